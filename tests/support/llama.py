"""Real `llama-server` and `ollama` processes, on tiny models that have real tokenizers and always say "ok"."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The tokenizer's repository, llama.cpp's name for its pre-tokenizer, and the window that the model claims.
TOKENIZERS = {
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", 8_192),
    "gpt2": ("openai-community/gpt2", "gpt-2", 262_144),
}


def program(name):
    found = shutil.which(name, path=os.pathsep.join([str(CACHE / name / "bin"), os.environ["PATH"]]))
    if found is None:
        raise RuntimeError(f"{name} is not on PATH. `.ci/run` installs it from conda-forge.")
    return found


def model_file(name):
    if not (path := CACHE / f"{name}.gguf").exists():
        CACHE.mkdir(exist_ok=True)
        _write_model(*TOKENIZERS[name], partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def _write_model(repository, pre_tokenizer, trained_tokens, path):
    import gguf
    import numpy
    from huggingface_hub import hf_hub_download

    tokenizer = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = {**tokenizer["model"]["vocab"], **{text: token["id"] for text, token in added.items()}}
    vocabulary, width = sorted(ids, key=ids.get), 32
    end = ids.get("<|im_end|>", ids["<|endoftext|>"])
    is_control = [text in added and added[text]["special"] for text in vocabulary]

    writer = gguf.GGUFWriter(path, "llama")
    settings = {
        "context_length": trained_tokens, "embedding_length": width, "feed_forward_length": width, "block_count": 1,
        "head_count": 1, "head_count_kv": 1, "rope_dimension_count": width, "layer_norm_rms_eps": 1e-5, "file_type": 0,
        "tokenizer_model": "gpt2", "tokenizer_pre": pre_tokenizer, "token_list": vocabulary, "chat_template": CHATML,
        "token_types": [gguf.TokenType.CONTROL if control else gguf.TokenType.NORMAL for control in is_control],
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": end, "eos_token_id": end, "add_bos_token": False,
    }  # fmt: skip
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)

    # The one layer does nothing, so the next token depends on the last alone: anything gives "ok", and "ok" ends.
    axes = numpy.eye(width, dtype="float32")
    embedding = numpy.tile(axes[0], (len(vocabulary), 1))
    output = numpy.zeros_like(embedding)
    embedding[ids["ok"]], output[ids["ok"]], output[end] = axes[1], 10 * axes[0], 10 * axes[1]
    tensors = {"token_embd": embedding, "output": output}
    tensors |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], axes.sum(axis=0))
    idle = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, tensor in (tensors | {f"blk.0.{name}": 0 * axes for name in idle}).items():
        writer.add_tensor(f"{name}.weight", tensor)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


class Server:
    """A process on a free loopback port, which can be killed and started again."""

    health = "/health"
    environment = None

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.root = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.root}/v1"

    def start(self):
        self._process = subprocess.Popen(
            self.command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for _ in range(1_200):
            with suppress(OSError), urllib.request.urlopen(self.root + self.health, timeout=5):
                return self
            if self._process.poll() is not None:
                break
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"{self.command} did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self._process.terminate()  # Ollama then stops its own runner.
        self._process.wait()


class Llama(Server):
    def __init__(self, model, window):
        super().__init__()
        self.model, self.window = model, window
        self.command = [program("llama-server"), "-m", model_file(model), "--alias", model, "-c", str(window)]
        self.command += ["-np", "1", "-t", "1", "--host", "127.0.0.1", "--port", str(self.port), "--offline", "--no-ui"]

    def count(self, messages):
        """The tokens that these messages take, whatever the window."""
        prompt = self._post("/apply-template", {"messages": messages})["prompt"]
        return len(self._post("/tokenize", {"content": prompt, "parse_special": True})["tokens"])

    def _post(self, path, body):
        request = urllib.request.Request(
            self.root + path, json.dumps(body).encode(), {"content-type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)


class Ollama(Server):
    health = "/api/version"

    def __init__(self, home, window):
        super().__init__()
        self.home, self.command = home, [program("ollama"), "serve"]
        private = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NO_CLOUD": "1"}
        self.environment = os.environ | private | {"OLLAMA_CONTEXT_LENGTH": str(window)}

    def create(self, model, renderer=None):
        """Its template puts the descriptions of any tools in a system message of their own.

        With the name of one of Ollama's own renderers, the model has that name, and that renderer takes its place.
        """
        template = (
            "{{ if .Tools }}<|im_start|>system\n{{ range .Tools }}{{ .Function.Description }}{{ end }}<|im_end|>\n"
            "{{ end }}"
            "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
        )
        form = f"RENDERER {renderer}\nPARSER {renderer}" if renderer else f'TEMPLATE """{template}"""'
        recipe = self.home / "Modelfile"
        recipe.write_text(f"FROM {model_file(model)}\nPARAMETER num_thread 1\n{form}\n")
        command = [program("ollama"), "create", renderer or model, "-f", recipe]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)
