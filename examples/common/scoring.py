"""sacreBLEU, with words that suit the language of the references."""

from sacrebleu.metrics import BLEU

from .command_line import UsageError, warn
from .languages import HAN, HANGUL, KANA, UNSPACED, composed, count_characters, script_share

# sacreBLEU's others download a model.
TOKENIZERS = ("13a", "intl", "zh", "char", "ja-mecab", "ko-mecab", "none")


def _usual_tokenizer(references: list[str]) -> str:
    """13a splits at spaces, so a Chinese sentence is one word to it, and a Korean phrase too."""
    counts = count_characters(references)
    found = script_share(counts, UNSPACED + HANGUL)
    if found < 0.1:
        return "13a"
    chinese = script_share(counts, HAN) > 0.9 * found and script_share(counts, KANA) < 0.05 * found
    return "zh" if chinese else "char"


def bleu_report(translations: list[str], references: list[str], tokenize: str) -> str:
    """The score, and on a second line its signature."""
    translations, references = [*map(composed, translations)], [*map(composed, references)]
    try:
        bleu = BLEU(tokenize=_usual_tokenizer(references) if tokenize == "auto" else tokenize)
    except RuntimeError as error:  # it names the package to install
        raise UsageError(" ".join(str(error).split())) from None
    score = bleu.corpus_score(translations, [references])
    if not score.totals[-1]:
        warn("no translation has four words, so BLEU is 0: see --tokenize")
    return f"{score}\n{bleu.get_signature()}"
