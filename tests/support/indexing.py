"""PyTorch's ways to use an index. Each takes `torch`, a square table and two indices."""

SIZE = 5


def _assign(torch, table, index):
    table[:, index] = 7
    return table


OPERATIONS = {
    "embedding": lambda torch, x, i: torch.nn.functional.embedding(i, x),
    "embedding_bag": lambda torch, x, i: torch.nn.functional.embedding_bag(i[None], x),
    "gather": lambda torch, x, i: x.gather(-1, i.expand(SIZE, 2)),
    "index_select": lambda torch, x, i: x.index_select(1, i),
    "take": lambda torch, x, i: x[0].take(i),
    "put": lambda torch, x, i: x[0].put(i, x[1, :2], accumulate=True),
    "index": lambda torch, x, i: x[i],
    "two indices": lambda torch, x, i: x[None, i.abs() % 2, i],
    "assignment": _assign,
    "index_put": lambda torch, x, i: x.index_put((i,), x[:2], accumulate=True),
    "scatter": lambda torch, x, i: x.scatter(0, i[None], 1.0),
    "scatter_add_": lambda torch, x, i: x.scatter_add_(0, i[None], x + 1),
    "scatter_reduce": lambda torch, x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "index_add": lambda torch, x, i: x.index_add(0, i, x[:2], alpha=2),
    "index_copy_": lambda torch, x, i: x.index_copy_(0, i, x[:2] + 1),
    "index_fill": lambda torch, x, i: x.index_fill(0, i, 3),
    "one_hot": lambda torch, x, i: torch.nn.functional.one_hot(i, SIZE),
    "cross_entropy": lambda torch, x, i: torch.nn.functional.cross_entropy(x[:2], i),
    "ignore_index": lambda torch, x, i: torch.nn.functional.nll_loss(x[:2], i, ignore_index=-1),
    "nll_loss of pixels": lambda torch, x, i: torch.nn.functional.nll_loss(x[None, :, :2], i[None]),
    "multi_margin_loss": lambda torch, x, i: torch.nn.functional.multi_margin_loss(x[:2], i),
}
