"""Expected sums along a Markov chain: x = b + P x, where each row of P sums to at most 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack, lu_solve
from scipy.sparse import csgraph, csr_array, eye_array, linalg

from monteq.core.arrays import Bools, Floats, Ints

RELATIVE_TOLERANCE = 1e-12  # a smaller relative difference may be rounding error

_MAX_DENSE_STATES = 800  # cheap to factorize with any sparsity pattern
_RESIDUAL_TOLERANCE = 1e-14
_MAX_FACTORIZATION_COST = 1e11  # operations, to factorize a system on which iteration stalls
_UNPRECONDITIONED_RESTARTS, _MAX_RESTARTS = 5, 200


@dataclass(frozen=True)
class ExpectedReturns:
    values: Floats
    magnitudes: Floats  # the scale of each value's rounding error


class MarkovChain:
    """A chain that terminates with probability 1, or whose matrix includes a discount.

    LU factorization is exact, and cheap if states have few neighbors. A Krylov method converges
    quickly on the fast-mixing chains whose factors would fill in. A chain on which it stalls mixes
    slowly, and so usually has sparse factors after all.
    """

    def __init__(self, matrix: csr_array) -> None:
        self._system = eye_array(matrix.shape[0], format="csr") - matrix
        self._factorization_cost = _estimate_factorization_cost(self._system)
        is_cheap = self._factorization_cost <= 3 * matrix.shape[0] ** 2
        self._direct_solver = _build_lu_solver(self._system) if is_cheap else None

    @property
    def is_factorized(self) -> bool:
        return self._direct_solver is not None

    def compute_expected_sums(self, rewards: Floats) -> Floats:
        """Compute (I − P)⁻¹ rewards, the expected total from each state."""
        return self._solve_system(rewards, transposed=False)

    def compute_expected_visits(self, start_distribution: Floats) -> Floats:
        """Compute (I − Pᵀ)⁻¹ start_distribution, the expected visits to each state."""
        return self._solve_system(start_distribution, transposed=True)

    def _solve_system(self, rhs: Floats, transposed: bool) -> Floats:
        if self._direct_solver is None:
            system = self._system.T.tocsr() if transposed else self._system
            can_factorize = self._factorization_cost <= _MAX_FACTORIZATION_COST
            max_restarts = _UNPRECONDITIONED_RESTARTS if can_factorize else _MAX_RESTARTS
            if (solution := _solve_iteratively(system, rhs, max_restarts)) is not None:
                return solution
            self._direct_solver = _build_lu_solver(self._system)
        return self._direct_solver(rhs, transposed)


def compute_discounted_returns(matrix: csr_array, rewards: Floats) -> ExpectedReturns:
    chain = MarkovChain(matrix)
    values = chain.compute_expected_sums(rewards)
    if chain.is_factorized:
        return ExpectedReturns(values, chain.compute_expected_sums(np.abs(rewards)))
    # An iterative solver spreads the rounding error of the largest value over all states.
    return ExpectedReturns(values, np.full(len(values), np.abs(values).max()))


def compute_undiscounted_returns(matrix: csr_array, rewards: Floats) -> ExpectedReturns:
    """Sum rewards along a chain that may not terminate.

    A divergent sum is ±inf, or NaN if it has recurrent rewards of both signs. A closed class with
    no rewards has the value 0.
    """
    transient_matrix, is_recurrent = remove_recurrent_transitions(matrix)
    returns = compute_discounted_returns(transient_matrix, np.where(is_recurrent, 0.0, rewards))
    is_positive = _find_states_reaching(matrix, is_recurrent & (rewards > 0))
    is_negative = _find_states_reaching(matrix, is_recurrent & (rewards < 0))
    conditions = [is_positive & is_negative, is_positive, is_negative, is_recurrent]
    values = np.select(conditions, [np.nan, np.inf, -np.inf, 0.0], returns.values)
    return ExpectedReturns(values, returns.magnitudes)


def _find_states_reaching(matrix: csr_array, is_goal: Bools) -> Bools:
    """Find the states from which a goal is reachable, including the goals."""
    if not is_goal.any():
        return is_goal
    return np.isfinite(csgraph.dijkstra(matrix.T, indices=np.flatnonzero(is_goal), min_only=True))


def find_closed_classes(matrix: csr_array) -> tuple[Ints, Bools]:
    """Return each state's communicating class, and whether it has no exit and no termination."""
    class_count, classes = csgraph.connected_components(matrix, connection="strong")
    sources, targets = matrix.tocoo().coords
    has_exit = np.zeros(class_count, dtype=np.bool_)
    has_exit[classes[sources[classes[sources] != classes[targets]]]] = True
    has_exit[classes[matrix.sum(axis=1) < 1 - RELATIVE_TOLERANCE]] = True
    return classes, ~has_exit[classes]


def remove_recurrent_transitions(matrix: csr_array) -> tuple[csr_array, Bools]:
    """Return the matrix with the rows of recurrent states zeroed, and a mask of those states."""
    _, is_recurrent = find_closed_classes(matrix)
    if is_recurrent.any():
        matrix = csr_array(matrix.multiply(~is_recurrent[:, None]))
    return matrix, is_recurrent


def _estimate_factorization_cost(system: csr_array) -> float:
    """Estimate the operation count from the row bandwidths in reverse Cuthill-McKee order."""
    if system.shape[0] <= _MAX_DENSE_STATES:
        return 0
    graph = abs(system) + abs(system.T) + eye_array(system.shape[0])
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    positions = np.argsort(order).astype(np.float64)
    bandwidths = positions - np.minimum.reduceat(positions[graph.indices], graph.indptr[:-1])
    return float(bandwidths @ bandwidths)


def _build_lu_solver(system: csr_array) -> Callable[[Floats, bool], Floats]:
    """Return a function of (right-hand side, transposed) that solves the system.

    If a cycle's exit probability is lost to rounding, the system is singular and all sums are NaN.
    """
    size = system.shape[0]
    if size <= _MAX_DENSE_STATES and system.nnz > size**2 / 50:
        # These factors would be dense anyway. Factorizing the transpose pivots on the diagonal.
        factors, pivots, is_singular = lapack.dgetrf(system.toarray().T)
        if is_singular:
            return _solve_singular_system
        return lambda rhs, transposed: lu_solve(
            (factors, pivots), rhs, trans=0 if transposed else 1, check_finite=False
        )
    # Diagonal pivots are stable here, and keep tiny values accurate next to large ones.
    try:
        factorization: Any = linalg.splu(  # the stubs of its `solve` lack the second argument
            system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True}
        )
    except RuntimeError:
        return _solve_singular_system
    return lambda rhs, transposed: factorization.solve(rhs, "T" if transposed else "N")


def _solve_singular_system(rhs: Floats, transposed: bool) -> Floats:
    return np.full(rhs.shape, np.nan)


def _solve_iteratively(system: csr_array, rhs: Floats, max_restarts: int) -> Floats | None:
    """Solve by GCROT(m, k), or return None if that does not converge in `max_restarts`."""
    scale = np.abs(rhs).max() or 1.0
    rhs, x, preconditioner = rhs / scale, np.zeros(len(rhs)), None
    subspace: list[Any] = []  # the slowly converging directions, which gcrotmk recycles
    for restart in range(max_restarts):
        tolerance = _RESIDUAL_TOLERANCE * (np.linalg.norm(x) + np.linalg.norm(rhs))
        if np.linalg.norm(rhs - system @ x) <= tolerance:
            return np.asarray(x * scale)
        if restart == _UNPRECONDITIONED_RESTARTS:
            preconditioner = _build_spanning_tree_preconditioner(system)
        x, _ = linalg.gcrotmk(
            system, rhs, x, rtol=0, atol=tolerance / 2, maxiter=1, M=preconditioner, CU=subspace
        )
    return None


def _build_spanning_tree_preconditioner(system: csr_array) -> linalg.LinearOperator[np.float64]:
    """Factorize a spanning tree, which has no fill-in and solves a long path in one iteration."""
    tree = csgraph.minimum_spanning_tree(-abs(system) - abs(system.T))
    pattern = (tree + tree.T + eye_array(system.shape[0])).astype(bool)
    solve = _build_lu_solver(csr_array(system.multiply(pattern)))
    return linalg.LinearOperator(system.shape, lambda rhs: solve(rhs, False), dtype=np.float64)
