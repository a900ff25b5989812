"""One BPE vocabulary for both languages (section 5.1)."""

import io
import re
from collections.abc import Iterable, Sequence

import sentencepiece

from ablations.errors import UserError
from ablations.tokens import BOS, EOS, PAD, UNK


def _one_space(text: str) -> str:
    return " ".join(text.split())


class Subwords:
    """Text to piece ids and back. Nothing but white space is normalised."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @staticmethod
    def learn(lines: Iterable[str], vocab_size: int) -> "Subwords":
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(_one_space, lines),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                character_coverage=1.0,
                normalization_rule_name="identity",
                pad_id=PAD,
                unk_id=UNK,
                bos_id=BOS,
                eos_id=EOS,
                minloglevel=2,
            )
        except RuntimeError as error:
            if most := re.search(r"value <= (\d+)", str(error)):
                limit = f"at most {most[1]}"
            elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                limit = f"at least {least[1]}"
            else:
                raise
            raise UserError(
                f'"data.vocab_size" cannot be {vocab_size} for this corpus; use {limit}'
            ) from None
        return Subwords(model.getvalue())

    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self._processor))))

    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        """Each line's ids, ending in EOS."""
        return self._processor.encode([_one_space(line) for line in lines], add_eos=True)

    def decode(self, ids: Sequence[int]) -> str:
        return _one_space(self._processor.decode(list(ids)))
