"""Gymnasium's classic control dynamics in Numba. Each step updates `state` in place."""

from math import cos, pi, sin

import numpy as np

from monteq.core.arrays import Floats
from monteq.jit import compile_kernel

MOUNTAIN_CAR, CART_POLE, ACROBOT, PENDULUM = range(4)
MAX_MEASUREMENTS = 4


@compile_kernel
def sample_initial_state(dynamics_id: int, state: Floats) -> None:
    state[:] = 0
    if dynamics_id == MOUNTAIN_CAR:
        state[0] = np.random.uniform(-0.6, -0.4)
    elif dynamics_id == PENDULUM:
        state[0], state[1] = np.random.uniform(-pi, pi), np.random.uniform(-1, 1)
    else:
        limit = 0.05 if dynamics_id == CART_POLE else 0.1
        for index in range(4):
            state[index] = np.random.uniform(-limit, limit)


@compile_kernel
def step_dynamics(dynamics_id: int, state: Floats, action: int) -> tuple[float, bool]:
    """Apply `action` and return (reward, terminated)."""
    if dynamics_id == MOUNTAIN_CAR:
        return _step_mountain_car(state, action - 1.0)
    if dynamics_id == CART_POLE:
        return _step_cart_pole(state, 20.0 * action - 10)
    if dynamics_id == ACROBOT:
        return _step_acrobot(state, action - 1.0)
    return _step_pendulum(state, 2.0 * action - 2)


@compile_kernel
def _clip_symmetric(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@compile_kernel
def _wrap_angle(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


@compile_kernel
def _step_mountain_car(state: Floats, force: float) -> tuple[float, bool]:
    velocity = _clip_symmetric(state[1] + 0.001 * force - 0.0025 * cos(3 * state[0]), 0.07)
    state[0] = min(max(state[0] + velocity, -1.2), 0.6)
    state[1] = 0.0 if state[0] == -1.2 and velocity < 0 else velocity
    return -1.0, state[0] >= 0.5 and state[1] >= 0


@compile_kernel
def _step_cart_pole(state: Floats, force: float) -> tuple[float, bool]:
    mass, pole_mass, half_length, time_step = 1.1, 0.1, 0.5, 0.02
    angle, angular_velocity = state[2], state[3]
    base_acceleration = (force + pole_mass * half_length * angular_velocity**2 * sin(angle)) / mass
    inertia = half_length * (4 / 3 - pole_mass * cos(angle) ** 2 / mass)
    angular_acceleration = (9.8 * sin(angle) - cos(angle) * base_acceleration) / inertia
    state[0] += time_step * state[1]
    state[1] += time_step * (
        base_acceleration - pole_mass * half_length * angular_acceleration * cos(angle) / mass
    )
    state[2] += time_step * angular_velocity
    state[3] += time_step * angular_acceleration
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > pi / 15


@compile_kernel
def _compute_acrobot_accelerations(
    upper_angle: float,
    lower_angle: float,
    upper_velocity: float,
    lower_velocity: float,
    torque: float,
) -> tuple[float, float]:
    """Compute the angular accelerations of two links of unit length, mass and inertia."""
    inertia, coupling, coriolis_factor = (
        3.5 + cos(lower_angle),
        1.25 + 0.5 * cos(lower_angle),
        0.5 * sin(lower_angle),
    )
    lower_load = 4.9 * sin(upper_angle + lower_angle)
    upper_load = (
        14.7 * sin(upper_angle)
        + lower_load
        - coriolis_factor * lower_velocity * (lower_velocity + 2 * upper_velocity)
    )
    net_torque = (
        torque + coupling / inertia * upper_load - coriolis_factor * upper_velocity**2 - lower_load
    )
    lower_acceleration = net_torque / (1.25 - coupling**2 / inertia)
    return -(coupling * lower_acceleration + upper_load) / inertia, lower_acceleration


@compile_kernel
def _step_acrobot(state: Floats, torque: float) -> tuple[float, bool]:
    """Integrate 0.2 s with one fourth-order Runge-Kutta step."""
    a, b, u, v = state[0], state[1], state[2], state[3]
    da = db = du = dv = 0.0
    for time_offset, weight in ((0.0, 1.0), (0.1, 2.0), (0.1, 2.0), (0.2, 1.0)):
        stage_state = (
            a + time_offset * da,
            b + time_offset * db,
            u + time_offset * du,
            v + time_offset * dv,
        )
        da, db = stage_state[2], stage_state[3]
        du, dv = _compute_acrobot_accelerations(stage_state[0], stage_state[1], da, db, torque)
        for index, derivative in enumerate((da, db, du, dv)):
            state[index] += 0.2 / 6 * weight * derivative
    state[0], state[1] = _wrap_angle(state[0]), _wrap_angle(state[1])
    state[2], state[3] = _clip_symmetric(state[2], 4 * pi), _clip_symmetric(state[3], 9 * pi)
    terminated = -cos(state[0]) - cos(state[0] + state[1]) > 1
    return (0.0 if terminated else -1.0), terminated


@compile_kernel
def _step_pendulum(state: Floats, torque: float) -> tuple[float, bool]:
    cost = state[0] ** 2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
    state[1] = _clip_symmetric(state[1] + 0.05 * (15 * sin(state[0]) + 3 * torque), 8.0)
    state[0] = _wrap_angle(state[0] + 0.05 * state[1])
    return -cost, False
