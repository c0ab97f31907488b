"""The coefficients of the infection model, for the standard patient and six patient groups."""

from flax import struct

GROUPS = (0, 1, 2, 3, 4, 5)

# Relative change of each coefficient in groups 0 to 5 (Killian et al., 2017, as used by Mu et al., 2022).
_CHANGES = {
    "lambda1": (0.196977, 0.196709, -0.201983, 0.191458, -0.201485, -0.171643),
    "lambda2": (0.305771, 0.079737, -0.365331, -0.086819, -0.299255, 0.302535),
    "k1": (-0.012384, -0.118823, 0.09926, 0.314923, 0.270599, 0.055186),
    "k2": (0.12035, -0.275355, 0.199192, 0.059658, -0.295807, -0.495818),
    "f": (0.281186, -0.218018, 0.235752, -0.423717, -0.274823, 0.017097),
    "m1": (-0.014908, -0.251452, -0.805283, 0.018521, -0.033153, 0.11987),
    "m2": (-0.139342, 0.329627, -0.200407, 0.139712, -0.062431, 0.346643),
    "lambda_e": (-0.008378, 0.195399, 0.601174, -0.187859, -0.128473, 0.030613),
    "b_e": (-0.126914, -0.233539, -0.019492, 0.009385, 0.198136, -0.004193),
    "k_b": (-0.04108, 0.137975, 0.168118, -0.383704, 0.14823, 0.053341),
    "d_e": (0.238031, -0.17607, 0.202939, 0.142928, 0.431999, 0.426832),
    "k_d": (-0.340847, -0.412455, -0.183044, -0.364368, -0.339949, 0.118644),
}


@struct.dataclass
class Patient:
    """Coefficients of Adams et al. (2004), in days and millilitres. The defaults are the standard patient.

    Type 1 target cells are CD4+ T cells, type 2 are macrophages, and effectors are cytotoxic T cells.
    """

    lambda1: float = 1e4  # production of type 1 cells
    lambda2: float = 31.98  # production of type 2 cells
    d1: float = 0.01  # death rate of type 1 cells
    d2: float = 0.01  # death rate of type 2 cells
    k1: float = 8e-7  # infection rate of type 1 cells
    k2: float = 1e-4  # infection rate of type 2 cells
    f: float = 0.34  # share of the first drug's efficacy that reaches type 2 cells
    delta: float = 0.7  # death rate of infected cells
    m1: float = 1e-5  # clearance of infected type 1 cells by effectors
    m2: float = 1e-5  # clearance of infected type 2 cells by effectors
    n_t: float = 100.0  # virions released per infected cell
    c: float = 13.0  # death rate of virions
    rho1: float = 1.0  # virions used to infect a type 1 cell
    rho2: float = 1.0  # virions used to infect a type 2 cell
    lambda_e: float = 1.0  # production of effectors
    b_e: float = 0.3  # greatest birth rate of effectors
    k_b: float = 100.0  # infected cells at which that birth rate is half reached
    d_e: float = 0.25  # greatest death rate of effectors caused by the infection
    k_d: float = 500.0  # infected cells at which that death rate is half reached
    delta_e: float = 0.1  # natural death rate of effectors


def patient_of(group: int | None) -> Patient:
    """Return the patient of a group from 0 to 5, or the standard patient for `None`."""
    standard = Patient()
    if group is None:
        return standard
    if isinstance(group, bool | float) or group not in GROUPS:
        raise ValueError(f"Unknown HIV group {group!r}. Choose None (the standard patient) or 0 to 5.")
    return Patient(**{name: getattr(standard, name) * (1 + p[group]) for name, p in _CHANGES.items()})
