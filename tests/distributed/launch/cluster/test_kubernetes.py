import copy
import runpy
import sys

import pytest
import yaml
from distributed.launch.cluster import launching

EXAMPLE = launching.ROOT / "examples" / "kubernetes"
SERVICE, JOB = yaml.safe_load_all((EXAMPLE / "job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
DECLARED = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}


def test_the_manifest_fits_the_published_schema():
    utils = pytest.importorskip("kubernetes_validate.utils")
    for resource in (SERVICE, JOB):
        utils.validate(resource, utils.latest_version(), strict=True)
    misspelt = copy.deepcopy(JOB)
    misspelt["spec"]["template"]["spec"]["subDomain"] = "train"
    with pytest.raises(utils.ValidationError):
        utils.validate(misspelt, utils.latest_version(), strict=True)


def test_the_parts_of_the_example_fit_each_other():
    spec, name = JOB["spec"], JOB["metadata"]["name"]
    assert spec["completionMode"] == "Indexed"
    assert spec["completions"] == spec["parallelism"] == int(DECLARED["WORLD_SIZE"])
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert SERVICE["spec"]["selector"] == {"job-name": name}
    assert POD["subdomain"] == SERVICE["metadata"]["name"]
    lines = (EXAMPLE / "Dockerfile").read_text().splitlines()
    copies = [line for line in lines if line.startswith("COPY") and "--from" not in line]
    copied = [path for line in copies for path in line.split()[1:-1]]
    assert all((launching.ROOT / path).exists() for path in copied)
    assert f"examples/kubernetes/{CONTAINER['command'][-1]}" in copied


@pytest.mark.timeout(300)
def test_two_pods_with_the_manifests_environment_give_the_plain_result(hosts, tmp_path, capsys):
    names = [f"{JOB['metadata']['name']}-{index}" for index in range(len(hosts))]
    records = [f"{h.address} {n}.{POD['subdomain']} {n}" for h, n in zip(hosts, names, strict=True)]
    (tmp_path / "hosts").write_text("\n".join(["127.0.0.1 localhost", *records, ""]))
    # Each pod gets its own name, and a file in place of the Service's DNS records.
    prepare = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
    then = "jobs.check_sparsity_and_tables(distributed_backend='k8s')"
    program = (
        "import runpy, sys; from distributed.launch.cluster import jobs; "
        "runpy.run_path(sys.argv[1], {}, '__main__')"
    )
    command = [sys.executable, "-c", f"{program}; {then}", EXAMPLE / CONTAINER["command"][-1]]
    pods = [
        launching.start(
            hosts[index],
            [
                "unshare",
                "--mount",
                "--uts",
                "sh",
                "-c",
                prepare,
                tmp_path / "hosts",
                name,
                *command,
            ],
            tmp_path / name,
            JOB_COMPLETION_INDEX=index,
            **DECLARED,
        )
        for index, name in enumerate(names)
    ]
    example = runpy.run_path(str(EXAMPLE / "train.py"))
    example["train"].__wrapped__(*example["build"]())
    launching.succeed(pods)
    plain = capsys.readouterr().out
    assert plain.count("\n") == 4
    assert plain in pods[0].log.read_text() and "epoch" not in pods[1].log.read_text()
