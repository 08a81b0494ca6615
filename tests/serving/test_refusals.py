"""What vLLM on kernmill cannot serve ends its start, with the reason."""

import json

import pytest
import served_checkpoints
import served_models as served
import transformers
from safetensors.torch import load, save_file

import kernmill as km


def _refusal(folder, *args, **options):
    with pytest.raises(Exception) as caught, served.engine(folder, *args, **options):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"cpu_offload_gb": 1}, "offloaded weights"),
        ({"runner": "pooling"}, "pooling"),
        ({"quantization": "fp8", "dtype": "bfloat16"}, "use --quantize"),
        ({"attention_backend": "TRITON_ATTN"}, "asks for TRITON_ATTN"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"kernmill": {"quantise": "int4"}}, "quantize"),
        ({"kernmill": {"quantize": "int7"}}, "int7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused(options, reason, tmp_path):
    served.model("llama").save_pretrained(tmp_path)
    assert reason in _refusal(tmp_path, **options)


def test_a_hybrid_model_is_refused(tmp_path):
    transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"]).save_pretrained(tmp_path)
    assert "recurrent or hybrid" in _refusal(tmp_path)


def test_a_flawed_checkpoint_is_refused(tmp_path):
    served_checkpoints.write(served.model("llama"), "awq", tmp_path)
    assert "quantized already" in _refusal(tmp_path, {"quantize": "int8"})
    tensors = load((file := tmp_path / "model.safetensors").read_bytes())
    save_file({name: x for name, x in tensors.items() if "1.self_attn.k" not in name}, file)
    assert "layers.1.self_attn.qkv_proj.weight: expected all its 512 rows" in _refusal(tmp_path)
    save_file({name: x for name, x in tensors.items() if name != "model.norm.weight"}, file)
    assert "model.norm.weight" in _refusal(tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "bitnet"}}))
    assert "bitnet" in _refusal(tmp_path)


def test_a_bad_index_gives_no_token(tmp_path):
    def spoil(worker):
        runner = worker.model_runner
        prepare = runner.prepare_attn

        def spoiled(*args, **kwargs):
            tables, *rest = prepare(*args, **kwargs)
            tables[0].fill_(1 << 20)
            return tables, *rest

        runner.prepare_attn = spoiled

    served.model("llama").save_pretrained(tmp_path)
    with served.engine(tmp_path) as llm:
        llm.collective_rpc(spoil)
        with pytest.raises(km.ArgumentError, match="block_table"):
            served.generate(llm, count=1)


def test_a_model_that_reads_a_packed_weight_itself_is_refused(tmp_path, monkeypatch):
    from vllm.model_executor.models.llama import LlamaMLP

    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: x @ mlp.down_proj.weight.T)
    served.model("llama").save_pretrained(tmp_path)
    assert "reads a packed one" in _refusal(tmp_path, {"quantize": "int4", "fuse": False})
