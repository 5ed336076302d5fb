"""`peer_run` on Unsloth's model, in a venv that has Unsloth: python -m benchmarks.support.unsloth_run JOB.json"""

# Unsloth patches TRL and Transformers, so it is imported before them.
from unsloth import FastLanguageModel  # isort: skip

from pathlib import Path

from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from benchmarks.support import peer_run


def load(job):
    model, _ = FastLanguageModel.from_pretrained(
        job["model"],
        dtype=peer_run.DTYPES[job["precision"]],
        load_in_4bit=job["quantization"] == "nf4",
        use_exact_model_name=True,
        use_gradient_checkpointing=False,
    )
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing=False)
    set_peft_model_state_dict(model, load_file(Path(job["adapter"], "adapter_model.safetensors")))
    return model


if __name__ == "__main__":
    peer_run.load = load
    peer_run.main()
