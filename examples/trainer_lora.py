"""Fine-tune a pretrained language model with LoRA in Hugging Face's Trainer, compiled by tcompile.

    pip install '.[torch]' 'transformers>=5.27' accelerate peft
    python examples/trainer_lora.py my_text.txt --output run [--resume] [--eager]
    torchrun --nproc-per-node 2 examples/trainer_lora.py my_text.txt --output run

Each line of the UTF-8 file is one example, so the batches' lengths change. The first run downloads
350 MB from huggingface.co. Only `import tcompile` and `torch_compile_backend` are tcompile's.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import tcompile  # which adds its name to the back ends that the Trainer accepts

MAX_TOKENS = 256


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--output", required=True, help="the folder for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--batch", type=int, default=2, help="a step accumulates two of these")
    parser.add_argument("--resume", action="store_true", help="from the latest checkpoint")
    parser.add_argument("--eager", action="store_true", help="do not compile, for comparison")
    options = parser.parse_args()
    try:
        lines = options.text.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    options.lines = [line for line in lines if len(line.split()) > 1]
    if not options.lines:
        parser.error(f"{options.text} has no line of two words or more")
    return options


def model_with_adapters(name: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Compiled dropout draws other numbers than eager's. Without it, the losses can be compared.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning in each call, which breaks the graph
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))


class WithoutEmbeddingHook(TrainerCallback):
    """Checkpointing adds a hook that makes the embeddings require grad. Only reentrant checkpoints
    need that, and Dynamo breaks the graph at it."""

    def on_train_begin(self, args, state, control, model, **others):
        model.disable_input_require_grads()


def main() -> None:
    options = parse_options()
    set_seed(0)
    # With the `kernels` package installed, Llama's attention sets a global for the length of its
    # call. Dynamo would break the graph at each checkpoint for that.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    arguments = TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        save_steps=options.save_every,
        logging_steps=1,
        learning_rate=2e-3,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,  # once called gradient_checkpointing
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        torch_compile_backend=None if options.eager else "tcompile",
    )
    trainer = Trainer(
        model_with_adapters(options.model),
        arguments,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(line, truncation=True, max_length=MAX_TOKENS) for line in options.lines],
        callbacks=[WithoutEmbeddingHook()],
    )
    trainer.train(resume_from_checkpoint=options.resume)
    if trainer.is_world_process_zero():
        counts = tcompile.stats()
        print(f"{counts['graphs_compiled']} graphs compiled, {counts['fallbacks']} fallbacks")


if __name__ == "__main__":
    main()
