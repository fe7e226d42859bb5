import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from tests.support.omni import kept_scores
from vllm_loop_plugin.speech.kernels.sampling import fused, reference
from vllm_loop_plugin.speech.kernels.sampling.reference import BANNED, FREE, SEEN, UNDRAWN, Draws

BOTH = pytest.mark.parametrize("draw", [reference.draw, fused.draw], ids=["reference", "kernel"])
# temperature, top-k, top-p, penalty
SETTINGS = [
    (0.9, 50, 1, 1.05),
    (1, 50, 0.8, 1),
    (0, 0, 1, 3),
    (2, 0, 0.3, 1.5),
    (1, 1, 1, 1),
    (1.5, 1 << 20, 1, 0.5),
    (1, 5, 1e-6, 1),
]


def _state(settings, vocabulary):
    slots = len(settings)
    marks = torch.multinomial(torch.tensor([3.0, 1, 1]), slots * vocabulary, replacement=True)
    state = Draws(
        seeds=torch.randint(-(1 << 62), 1 << 62, (slots,)),
        settings=torch.tensor(settings, dtype=torch.float32)[:, None].repeat(1, 2, 1),
        marks=marks.view(slots, -1).to(torch.int8),
        codes=torch.full((slots, 5, 4), UNDRAWN, dtype=torch.int16),
    )
    return Draws(*(tensor.to(DEVICE) for tensor in state))


def _draw(draw, logits, codebook, slots, state, frame=3):
    rows, vocabulary = logits.shape
    batch = torch.stack([slots, torch.full_like(slots, frame)]).int().to(DEVICE)
    table = torch.randn(vocabulary, 24, device=DEVICE)
    codes, embedded = batch.new_zeros(rows, 4), table.new_zeros(rows, 24)
    draw(logits.to(DEVICE), codebook, batch, state, table, codes, embedded)
    assert torch.equal(embedded, table[codes[:, codebook]])
    assert torch.equal(state.codes[slots, frame, codebook].int(), codes[:, codebook])
    return codes[:, codebook].cpu().long()


@BOTH
@pytest.mark.parametrize(("codebook", "vocabulary"), [(0, 3072), (2, 2048), (1, 64)])
@pytest.mark.smoke
def test_the_draw_is_the_noisy_best_of_what_transformers_keeps(draw, codebook, vocabulary):
    settings = SETTINGS * (40 if HAS_GPU else 3)
    state, slots = _state(settings, vocabulary), torch.randperm(len(settings))
    logits, marks = 2 * torch.randn(len(slots), vocabulary), state.marks.cpu().clone()
    codes = _draw(draw, logits, codebook, slots, state)
    number = torch.tensor([3 * 4 + codebook])
    for row, slot in enumerate(slots):
        own = marks[slot] if codebook == 0 else torch.full((vocabulary,), FREE)
        scores = kept_scores(
            logits[row], (own == SEEN).nonzero()[:, 0], own == BANNED, *settings[slot]
        )
        noise = reference.gumbel_noise(state.seeds[slot, None].cpu(), number, vocabulary)
        assert codes[row] == (scores + noise[0]).argmax(), settings[slot]
    if codebook == 0:
        marks[slots, codes] = SEEN
    assert torch.equal(state.marks.cpu(), marks)


@BOTH
def test_a_code_that_is_there_stays(draw):
    state = _state(SETTINGS[:2], 64)
    state.codes[1, 3, 1] = 17
    logits = torch.zeros(2, 64).index_fill(1, torch.tensor(5), 100)
    assert _draw(draw, logits, 1, torch.arange(2), state).tolist() == [5, 17]


@BOTH
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_logits_give_a_code_in_range(draw, value):
    logits = torch.full((len(SETTINGS), 100), value)
    logits[::2, 7] = 1
    codes = _draw(draw, logits, 0, torch.arange(len(logits)), _state(SETTINGS, 100))
    assert ((codes >= 0) & (codes < 100)).all()


@pytest.mark.parametrize("varied", ["seeds", "high bits of seeds", "draws"])
def test_the_noise_samples_a_softmax(varied):
    counter, same = torch.arange(40_000), torch.full((40_000,), 7)
    given = {"seeds": (counter, same), "draws": (same, counter)}.get(varied, (counter << 32, same))
    logits = torch.randn(12)
    codes = (logits + reference.gumbel_noise(*given, 12)).argmax(1)
    pairs = (12 * codes[::2] + codes[1::2]).bincount(minlength=144)  # neighbours are independent
    expected = 20_000 * logits.softmax(0).outer(logits.softmax(0)).view(-1)
    assert ((pairs - expected) ** 2 / expected).sum() < 215  # chi-squared at p = 0.0001
