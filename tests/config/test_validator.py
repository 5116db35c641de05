import pytest

from nano_accel import ConfigError
from nano_accel.config.validator import Setting


def test_keys_take_any_letter_case_but_only_once():
    fields = Setting({"Drop-Fraction": 1, "seed": None}, "f").fields(["drop_fraction", "seed"])
    assert fields == {"drop_fraction": Setting(1, "f", "Drop-Fraction")}
    with pytest.raises(ConfigError, match="'seed' is given twice"):
        Setting({"seed": 1, "SEED": 2}, "f").fields(["seed"])


def test_an_unknown_key_names_its_place_and_the_nearest():
    update = Setting([{"update": {"frq": 1}}], "a.yaml").items()[0].fields(["update"])["update"]
    with pytest.raises(ConfigError, match=r"a.yaml: \[0\].update: .*'frq'. Did you mean 'freq'"):
        update.fields(["freq", "stop"])


@pytest.mark.parametrize(("text", "value"), [("90%", 0.9), (" 99.9 %", 0.999), ("1e-3", 0.001)])
def test_numbers_may_be_text(text, value):
    assert Setting(text, "f").number(0, 1) == value


@pytest.mark.parametrize("value", [90, "0,9", True, "nan", "%", [0.9], 10**400])
def test_what_is_no_fraction_is_refused(value):
    with pytest.raises(ConfigError, match="f: key: .* is not allowed.\nAllowed: a number from 0"):
        Setting(value, "f", "key").number(0, 1)


def test_whole_numbers_and_truth_values():
    assert [Setting(v, "f").integer() for v in ("1e4", 5.0, 2**60 + 1)] == [10**4, 5, 2**60 + 1]
    assert [Setting(v, "f").boolean() for v in (True, "No", "TRUE")] == [True, False, True]
    for value in (1.5, "100%", False, "inf"):
        with pytest.raises(ConfigError, match="whole number"):
            Setting(value, "f").integer()


@pytest.mark.parametrize("value", ["2", 2.0, True])
def test_a_strict_number_must_have_the_right_type_at_any_depth(value):
    flag = Setting([value], "", "cores", strict=True)
    with pytest.raises(ConfigError, match=r"^cores\[0\] is .*\nAllowed: a whole number"):
        flag.items()[0].integer()
    with (
        pytest.raises(ConfigError, match=r"^cores is \[.*\nAllowed: cores"),
        flag.allowing("cores"),
    ):
        flag.items()[0].integer()
