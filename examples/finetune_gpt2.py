"""Fine-tune the real distilgpt2 on a text file, through `tcompile.compile`, and sample from it.

    pip install '.[examples]'
    python examples/finetune_gpt2.py my_text.txt --steps 50 --prompt "Once upon a time"

The first run downloads 350 MB from huggingface.co. The text may be UTF-8, or UTF-16 with a BOM.
"""

import argparse
import codecs
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from rich.progress import MofNCompleteColumn, Progress
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tcompile as torch
import tcompile.nn as nn
import tcompile.nn.functional as F

END_OF_TEXT = "<|endoftext|>"


class InputError(Exception):
    """Something that the user can mend. It is shown without a traceback."""


def read_text(path: Path) -> str:
    """The same text whatever the file's encoding, byte order mark and line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    encoding = "UTF-8"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "UTF-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "UTF-16"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InputError(
            f"cannot decode {path} as {encoding}: {error.reason} at byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(
            f"cannot decode {path}: it has NUL bytes, so it is binary, or UTF-16 without a BOM"
        )
    if not text.strip():
        raise InputError(f"{path} is empty: it has no text to train on")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose weight is stored as [in, out]."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": Conv1D(width, 3 * width), "c_proj": Conv1D(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": Conv1D(width, 4 * width), "c_proj": Conv1D(4 * width, width)}
        )

    def forward(self, x):
        qkv = self.attn.c_attn(self.ln_1(x)).chunk(3, dim=-1)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in qkv)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn.c_proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, config: dict):
        super().__init__()
        width, self.context = config["n_embd"], config["n_positions"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(self.context, width)
        self.h = nn.Sequential(*(Block(width, config["n_head"]) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, ids):
        return self.ln_f(
            self.h(self.wte(ids) + self.wpe(torch.arange(ids.size(1), device=ids.device)))
        )

    def loss(self, windows):
        logits = F.linear(self(windows[:, :-1]), self.wte.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def next_logits(self, ids):
        return F.linear(self(ids)[0, -1], self.wte.weight)


def model_file(model: str, name: str) -> Path:
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            raise InputError(f"the folder {model} has no {name}")
        return Path(model, name)
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the hub's client has many classes of error
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot download {name} of {model}: {cause}") from None


def load(model: str) -> GPT2:
    config = json.loads(model_file(model, "config.json").read_text(encoding="utf-8"))
    if config.get("model_type") != "gpt2":
        raise InputError(f"{model} is not a GPT-2: its model_type is {config.get('model_type')!r}")
    network, stored = GPT2(config), load_file(model_file(model, "model.safetensors"))
    state = {
        name.removeprefix("transformer."): torch.from_numpy(array) for name, array in stored.items()
    }
    # The file also holds a causal mask for each layer.
    network.load_state_dict({name: state[name] for name in network.state_dict() if name in state})
    return network


def train(network: GPT2, tokens: np.ndarray, options: argparse.Namespace) -> None:
    length = min(options.length, network.context, len(tokens) - 1)
    rng, loss_of = np.random.default_rng(options.seed), torch.compile(network.loss, fullgraph=True)
    optimizer = torch.optim.AdamW(network.parameters(), lr=options.lr)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("compiling", total=options.steps)
        for step in range(1, options.steps + 1):
            starts = rng.integers(len(tokens) - length, size=(options.batch, 1))
            windows = torch.tensor(tokens[starts + np.arange(length + 1)], device=options.device)
            with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bf16):
                loss = loss_of(windows)
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            progress.update(task, advance=1, description=f"loss {loss.item():.3f}")
            if step in (1, options.steps) or step % 10 == 0:
                print(f"step {step:4}   loss {loss.item():.4f}")


@torch.no_grad()
def sample(network: GPT2, ids: list[int], count: int, end: int) -> list[int]:
    next_logits, device = torch.compile(network.next_logits), network.wte.weight.device
    for _ in range(count):
        top = next_logits(torch.tensor([ids[-network.context :]], device=device)).topk(40)
        ids = [*ids, top.indices[(top.values / 0.8).softmax(-1).multinomial(1)].item()]
        if ids[-1] == end:
            break
    return ids


def at_least(least: float, kind: type = int):
    def number(text: str):
        if not least <= kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return kind(text)

    return number


def device_named(text: str):
    try:
        return torch.empty(0, device=text).device
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the file to train on")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or a folder"
    )
    parser.add_argument("--device", type=device_named, default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--bf16", action="store_true", help="multiply in bfloat16: quick on a GPU")
    parser.add_argument("--steps", type=at_least(1), default=30)
    parser.add_argument("--batch", type=at_least(1), default=4)
    parser.add_argument(
        "--length", type=at_least(1), default=64, help="tokens in a training window"
    )
    parser.add_argument("--lr", type=at_least(0, float), default=5e-5)
    parser.add_argument(
        "--prompt", help="what the sample starts with; by default, the text's first words"
    )
    parser.add_argument("--sample", type=at_least(0), default=40, help="tokens to sample")
    parser.add_argument("--seed", type=at_least(0), default=0)
    options = parser.parse_args()
    try:
        text = read_text(options.text)
        tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
        tokens = np.array(tokenizer.encode(text).ids, np.int64)
        if len(tokens) < 2:
            raise InputError(
                f"{options.text} is too short: it has one token, and training needs two"
            )
        network = load(options.model).to(options.device)
    except InputError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    sys.stdout.reconfigure(errors="replace")  # the sample may hold what the terminal cannot show
    print(f"Fine-tuning {options.model} on {len(tokens):,} tokens.")
    torch.manual_seed(options.seed)
    train(network, tokens, options)
    end = tokenizer.token_to_id(END_OF_TEXT)
    prompt = tokens[:4].tolist() if options.prompt is None else tokenizer.encode(options.prompt).ids
    print("\n" + tokenizer.decode(sample(network, prompt or [end], options.sample, end)))


if __name__ == "__main__":
    main()
