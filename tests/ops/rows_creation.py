"""Making tensors, and the arguments that many operators share."""

from table import N, error, ints, real, row

row(
    "torch.arange(len(a)), torch.arange(1, len(a), 0.5), torch.eye(len(a), 3), torch.full((2, len(a)), 7)",
    real(N),
)
row(
    "torch.linspace(-1, 2, len(a)), torch.logspace(0, 1, len(a)), torch.hann_window(len(a))",
    real(N),
)
row(
    "torch.zeros_like(a), torch.full_like(a, 2), a.new_ones(2, 3), a.new_tensor([1, 2]), a.new_empty(0)",
    real(N),
)
row("torch.full((2,), a.detach()[0])", real(N))
row("torch.tril_indices(3, 4, -1), torch.triu_indices(3, 3)")
row(
    "torch.LongTensor([1, 2]), torch.FloatTensor(2, 3).zero_(), a.type(torch.IntTensor), a.type()",
    real(N),
)
row(
    "isinstance(a, torch.LongTensor), isinstance(a, torch.FloatTensor), a.new([1]), a.nelement()",
    ints(3, N),
)
row("torch.add(a, 1, out=b), torch.sum(a, axis=0, out=b[0]), b", real(N, 3).fixed, real(N, 3).fixed)
row(
    "c = a.new_empty(0), i.new_empty(0); torch.max(a, 0, out=c), c",
    real(N, 3).fixed,
    i=ints(2, 1),
    breaks=True,
)
row("torch.ones(2, layout=torch.strided, pin_memory=False), torch.cat([a, a], axis=0)", real(N))
row(
    "b = a.contiguous(memory_format=torch.channels_last); b, b.stride(), b.is_contiguous(), (b + 1).stride()",
    real(2, 3, N, 2),
)
row(
    "a.to(memory_format=torch.channels_last).stride(), a.mT.clone(memory_format=torch.contiguous_format).stride()",
    real(2, 3, N, 2),
)
row("a.as_strided((3, 2, 2), (1, 0, 4)), a.t().as_strided((2, 3), (5, 2))", real(N, 3))
row("a.view(-1).unfold(0, 18, 3)", real(N, 5))
row("a.view(torch.uint8), a.view(torch.int16).view(a.dtype)", real(N, 2).fixed, breaks=True)
row("b = a * 1; c = b[0]; b.t_(); b.unsqueeze_(0); b.mul_(2); b, c", real(N, 3), breaks=True)
error("torch.add(a, 1, out=a.detach())", real(2))
error("torch.exp(a, out=b)", real(2).fixed, ints(2, 2))
error("torch.zeros(-1)")
error("torch.arange(0, 5, -1)")
error("a.contiguous(memory_format=torch.channels_last)", real(2, 3))
error("torch.full((2,), 300, dtype=torch.uint8)")
error("a.half().masked_fill(a > 0, -1e9)", real(2))
error("a.int().fill_(nan)", real(2))
error("torch.randint(300, (2,), dtype=torch.uint8)")
row("torch.normal(a, 0.0), torch.bernoulli(a * 0 + 1)", real(N))

# Early PyTorch's spellings
row("torch.Tensor(a.size()).zero_()", real(N, 3))
row("torch.Tensor(a) * 2, a.new(a) * 3, torch.FloatTensor(size=(2, 1)).zero_()", real(N))
row("torch.Tensor([1, 2], device='cpu'), torch.Tensor(np.int64(2)).zero_()")
row("V = torch.autograd.Variable; V(a), V(a, requires_grad=True) * 2, isinstance(a, V)", real(N))
row("torch.add(a, -0.5, b), a.clone().sub_(2, b)", real(N), real(N))
row("a.clone().addcmul_(0.1, b, c), a.clone().addcdiv_(-2, b, c.exp())", real(N), real(N), real(N))

# NumPy's numbers, tensors and Python's types, where PyTorch takes them for numbers and dtypes
row("a.chunk(np.int64(2)), a.chunk(torch.tensor(2))", real(6), breaks=True)
row("a.add(a * a, alpha=a.detach().sum()), a.sub(a * a, alpha=torch.tensor(2))", real(N))
row("F.one_hot(a, a.max() + 1), F.pad(a, (1, 0), value=a.max())", ints(4, N), breaks=True)
row("a.max(dim=torch.tensor(1)), a.min(dim=torch.tensor(0))", real(N, 3), breaks=True)
row("a.scatter(1, i, value=torch.tensor(2.0))", a=real(N, 3), i=ints(3, N, 1))
row("a.clone().normal_(torch.tensor(3.0), torch.tensor(0.0))", real(N).fixed)
row("torch.randint(1, (2,), dtype=bool), torch.finfo(float).eps, torch.iinfo(int).max")
row(
    "b = a.clone(); b += np.ones(3); b /= np.full(3, 2.0); b",
    real(3).fixed,
    breaks=True,
    half=False,
)
