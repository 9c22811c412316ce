"""Runs llama.cpp's converters, in a process of their own since they bring another version of `gguf`."""

import json
import logging
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    source, jobs = Path(sys.argv[1]), json.loads(sys.argv[2])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    logging.disable(logging.WARNING)
    from conversion import get_model_class
    from conversion.base import TextModel

    for folder, target, *flags in jobs:
        is_adapter = Path(folder, "adapter_config.json").exists()
        config = {} if is_adapter else json.loads(Path(folder, "config.json").read_text())
        text = config | {key: value for key, value in config.get("text_config", {}).items() if value}
        if text.get("vocab_size", 999) < 999 and "head_size" not in text:  # generated, so it cannot know it by its hash
            kind = get_model_class(text["architectures"][0])
            kind.set_vocab, kind.get_vocab_base_pre = TextModel._set_vocab_gpt2, lambda *_: "gpt-2"
        sys.argv[1:] = [folder, "--outfile", target, "--outtype", "f32", *flags]
        runpy.run_path(str(source / f"convert_{'lora' if is_adapter else 'hf'}_to_gguf.py"), run_name="__main__")
