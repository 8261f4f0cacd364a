"""The trained all-MiniLM-L6-v2 answers sentences of natural lengths, in mixed batches and with no
setting, as ONNX Runtime does for each alone. It needs huggingface_hub, and downloads 90 MB.

PATH=build/bin:$PATH pytest tests/slow/test_sentences.py
"""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from harness import Daemon, assert_outputs_close, has_gpu, reference


def sentence(random, length):
    ids = random.integers(1000, 30000, (1, length))
    # Some callers pad a little themselves.
    mask = np.arange(length)[None] < length - random.choice([0, 0, 2])
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sentences_of_natural_lengths(device):
    if device == "cuda" and not has_gpu():
        pytest.skip("no NVIDIA GPU")
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    random, run = np.random.default_rng(0), reference(path)
    lengths = np.clip(random.lognormal(np.log(45), 0.8, 60), 5, 256).astype(int)
    calls = [sentence(random, length) for length in (*lengths, 300, 511, 512)]
    with Daemon({"minilm": path}, device=device, env={"GPUD_POISON_PADDING": "1"}) as daemon:
        with daemon.client.queue() as queue:
            for call in calls:
                queue.submit(daemon.model("minilm"), call)
            for call, answer in zip(calls, queue.collect_all(), strict=True):
                assert_outputs_close(answer, run(call))
        report = daemon.model_report("minilm")
        assert "a plan of its own" not in daemon.log()
    assert report["compiles"] <= 12
    assert report["batches"] < len(calls)
    assert report["padding_bytes"] > 0
