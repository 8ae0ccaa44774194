"""What is particular to the loss: it writes over its input, and trusts no target."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

from harness_kernels import cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in the interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OVERWRITTEN = "modified by an inplace operation"


@pytest.fixture
def leaf():
    torch.manual_seed(0)
    return torch.randn(6, 37, device=DEVICE, requires_grad=True)


@pytest.fixture
def target():
    return torch.tensor([0, 5, -100, 29, 7, 7], device=DEVICE)


def assert_same_gradient(loss, leaf):
    """`loss(f)` is a loss that is built from the cross-entropy `f`."""
    want, got = (torch.autograd.grad(loss(f), leaf) for f in (F.cross_entropy, cross_entropy))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("vocab", [37, 30], ids=["whole", "padded"])
def test_the_gradient_takes_the_place_of_the_logits(leaf, target, vocab):
    padded = leaf.clone()
    logits = padded[:, :vocab]
    loss = cross_entropy(logits, target)
    assert torch.equal(padded, leaf)
    (grad,) = torch.autograd.grad(loss, logits)
    assert grad.data_ptr() == logits.data_ptr()
    assert torch.equal(padded[:, vocab:], leaf[:, vocab:])
    assert_same_gradient(lambda f: f(leaf.clone()[:, :vocab], target), leaf)


def test_nothing_as_large_as_the_logits_is_allocated(leaf, target):
    logits = leaf.clone()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(cross_entropy(logits, target), logits)
    sizes = [
        max(x.cpu_memory_usage, x.device_memory_usage)
        for x in profile.function_events
        if x.name.startswith("aten::")
    ]
    assert 0 < max(sizes) < logits.nbytes


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :30]], ids=["leaf", "view"])
def test_a_leaf_is_left_alone(leaf, target, view):
    before = leaf.detach().clone()
    assert_same_gradient(lambda f: f(view(leaf), target), leaf)
    assert torch.equal(leaf, before)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[:1].expand(6, 37),
        lambda x: x.flatten().unfold(0, 37, 9)[:6],
        lambda x: x.T.contiguous().T,
    ],
    ids=["broadcast", "overlapping", "transposed"],
)
def test_logits_that_cannot_hold_their_gradient(leaf, target, arrange):
    assert_same_gradient(lambda f: f(arrange(leaf.clone()), target), leaf)


@pytest.mark.usefixtures("_also_dry")
def test_a_second_backward_raises(leaf, target):
    loss = cross_entropy(leaf.clone(), target)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        loss.backward()


def with_z_loss(f, leaf, target, keep=lambda logits: logits):
    logits = leaf * 2
    return logits.logsumexp(1).sum() + f(keep(logits.view(6, 37)), target)


def test_another_op_that_needs_the_logits_raises_unless_they_are_cloned(leaf, target):
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        with_z_loss(cross_entropy, leaf, target).backward()
    assert_same_gradient(lambda f: with_z_loss(f, leaf, target, torch.clone), leaf)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_hides_no_overwrite(leaf, target, reentrant):
    def loss(f):
        return checkpoint(lambda x: with_z_loss(f, x, target), leaf, use_reentrant=reentrant)

    if reentrant:
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            loss(cross_entropy).backward()
    else:
        assert_same_gradient(loss, leaf)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_can_be_scaled_in_place(leaf, target, reduction):
    assert_same_gradient(lambda f: f(leaf.clone(), target, reduction=reduction).div_(4).sum(), leaf)


@pytest.mark.parametrize("classes", [[7] * 6, [7, 0, 1, 7, 36, 2]], ids=["all", "some"])
def test_ignoring_a_class_of_the_vocabulary(leaf, classes):
    target = torch.tensor(classes, device=DEVICE)
    got, want = (f(leaf, target, ignore_index=7) for f in (cross_entropy, F.cross_entropy))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert_same_gradient(lambda f: f(leaf, target, ignore_index=7), leaf)


@pytest.mark.parametrize("outside", [37, -1, 2**40])
def test_a_target_outside_the_vocabulary_gives_nan(leaf, target, outside):
    target[5] = outside
    losses = cross_entropy(leaf, target, reduction="none")
    losses.sum().backward()
    assert losses.isnan().tolist() == leaf.grad.isnan().all(1).tolist() == [False] * 5 + [True]
