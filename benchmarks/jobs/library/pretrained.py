"""The pretrained models that the library jobs load. Running this fetches them."""

from __future__ import annotations

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


def fetch() -> None:
    from huggingface_hub import snapshot_download

    for name in (SMOLLM, MINILM, WHISPER):
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


if __name__ == "__main__":
    fetch()
