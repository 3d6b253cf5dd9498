"""One interface over `tokenizer.json` and SentencePiece. Nothing is added to text, and none of it is special."""

from abc import ABC, abstractmethod
from pathlib import Path

import tokenizers

from recall.errors import InputError


class _UnreadableError(InputError):
    """A library's parser has refused the bytes of a tokenizer."""


class Tokenizer(ABC):
    size: int
    eos: int | None  # the file's own end of text, for configs that name none
    file_name: str

    @abstractmethod
    def serialized(self) -> bytes: ...

    @abstractmethod
    def encode_all(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decoded after its prompt: SentencePiece would drop a leading space otherwise."""
        return self.decode(prompt + new)[len(self.decode(prompt)) :]


class JsonTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, text: str) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:
            if type(error) is not Exception:  # the parser raises the bare class, so this is not about the text
                raise
            raise _UnreadableError(error) from error
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True
        self.size, self.eos = self.backend.get_vocab_size(), self.backend.token_to_id("<|endoftext|>")

    def serialized(self) -> bytes:
        return str(self.backend.to_str()).encode()

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))


class SentencePieceTokenizer(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self.backend = sentencepiece.SentencePieceProcessor()
        try:
            self.backend.LoadFromSerializedProto(model)
        except RuntimeError as error:
            raise _UnreadableError(error) from error
        self.size = self.backend.GetPieceSize()
        self.eos = self.backend.eos_id() if self.backend.eos_id() >= 0 else None

    def serialized(self) -> bytes:
        return bytes(self.backend.serialized_model_proto())

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return list(self.backend.Encode(texts))

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.Decode(ids))


def open_tokenizer(path: Path) -> Tokenizer:
    try:
        if path.suffix.lower() == ".model":
            return SentencePieceTokenizer(path.read_bytes())
        return JsonTokenizer(path.read_text(encoding="utf-8-sig"))
    except ModuleNotFoundError as error:
        raise InputError(f"{path} is a SentencePiece model; run: pip install sentencepiece") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (_UnreadableError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is truncated or not a tokenizer: {error}") from error
