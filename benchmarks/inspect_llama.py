"""What `explain` costs for an 8B Llama of `transformers` on an H100. Run with an empty cache:

TCOMPILE_CACHE_DIR=$(mktemp -d) python -m benchmarks.inspect_llama [--batch N] [--no-cache]
"""

import argparse
import time

import psutil
import torch
import transformers

import tcompile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1, help="sequences of 4,096 tokens")
    parser.add_argument("--no-cache", action="store_true", help="return no keys and values")
    options = parser.parse_args()
    config = transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        use_cache=not options.no_cache,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        ids = torch.zeros(options.batch, 4096, dtype=torch.long)
    start = time.process_time()
    print(tcompile.explain(model, input_ids=ids, labels=ids))
    seconds, builders = time.process_time() - start, psutil.Process().children(recursive=True)
    building = sum(sum(x.cpu_times()[:4]) for x in builders)
    nbytes = sum(x.memory_info().rss for x in (psutil.Process(), *builders))
    print(f"{seconds:.0f} CPU seconds, and {building:.0f} to build kernels; {nbytes / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
