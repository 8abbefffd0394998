import random

import pytest

WORDS = {"ein": "a", "Hund": "dog", "läuft": "runs", "schnell": "fast", "Mann": "man", "rot": "red"}


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("text"), random.Random(0)
    sentences = [rng.sample([*WORDS], rng.randint(1, 3)) for _ in range(120)]
    (folder / "de").write_text("".join(" ".join(s) + "\n" for s in sentences) + "\n", "utf-8")
    (folder / "en").write_text(
        "".join(" ".join(map(WORDS.get, s)) + "\n" for s in sentences) + "x\n"
    )
    lines = [
        ". ".join(" ".join(s) for s in sentences[i : i + 4]) + ".\n\n" for i in range(0, 120, 4)
    ]
    (folder / "prose").write_text("".join(lines), "utf-8")
    return folder
