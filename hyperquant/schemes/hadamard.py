"""The rotation that an engine applies to a layer's input as it runs, and the tensor that asks for it."""

import torch


def sylvester(size: int) -> torch.Tensor:
    """Sylvester's Hadamard matrix of a power of two, as a checkpoint stores it: 1 and -1, in INT8."""
    matrix = torch.ones(1, 1, dtype=torch.int8)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=torch.int8), matrix)
    return matrix


def rotate(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Turns each row, in pieces as wide as the stored `matrix`. Sylvester's is its own inverse."""
    orthogonal = matrix.to(rows.device, torch.float32) / len(matrix) ** 0.5
    turned: torch.Tensor = rows.float().reshape(-1, len(matrix)) @ orthogonal
    return turned.view(rows.shape).to(rows.dtype)


def is_sylvester(matrix: torch.Tensor) -> bool:
    """Whether a stored tensor holds the values of `sylvester`."""
    return matrix.dim() == 2 and torch.equal(matrix.cpu().to(torch.int8), sylvester(len(matrix)))
