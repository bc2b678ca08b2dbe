"""Resource vectors packed into one integer, so that a sum or a comparison is one operation.

Each resource has a 96-bit field, at its index in the `ResourceRegistry`, that holds its amount in
thousandths. The top bit of a field is a guard bit. If the guard bits are set before a subtraction,
a guard bit stays set exactly where the field's result is not negative (SIMD within a register).
"""

from collections.abc import Iterable
from itertools import filterfalse

from ..events.units import MILLI, Resources, from_milli, to_milli

# No amount is negative, unless a name or a comment says that the vector is a difference.
ResourceVector = int
# A set of resources, represented by their guard bits.
ResourceMask = int

FIELD_WIDTH = 96
_GUARD_OFFSET = FIELD_WIDTH - 1
AMOUNT_MASK = (1 << _GUARD_OFFSET) - 1
GPU_INDEX = 2
GPU_SHIFT = GPU_INDEX * FIELD_WIDTH
MILLI_PER_DEVICE = MILLI

_MAX_CACHED_REQUIREMENTS = 10_000


class _GuardMaskCache(dict[int, ResourceMask]):
    """Maps a bit length to the guard bits of all fields up to the one that contains that bit."""

    def __missing__(self, bits: int) -> ResourceMask:
        self[bits] = sum(
            get_guard_bit(resource_index) for resource_index in range(bits // FIELD_WIDTH + 1)
        )
        return self[bits]


_guard_masks = _GuardMaskCache()


def get_guard_bit(resource_index: int) -> ResourceMask:
    return 1 << (resource_index * FIELD_WIDTH + _GUARD_OFFSET)


def get_amount(vector: ResourceVector, resource_index: int) -> int:
    return (vector >> (resource_index * FIELD_WIDTH)) & AMOUNT_MASK


def unpack_vector(vector: ResourceVector) -> list[int]:
    """Return the amounts in thousandths, by resource index, without trailing zeros."""
    return [(vector >> shift) & AMOUNT_MASK for shift in range(0, vector.bit_length(), FIELD_WIDTH)]


def pack_vector(thousandths: Iterable[tuple[int, int]]) -> ResourceVector:
    """Return the vector of (resource index, amount in thousandths) pairs."""
    return sum(value << (resource_index * FIELD_WIDTH) for resource_index, value in thousandths)


def list_resource_indexes(mask: ResourceMask) -> list[int]:
    return [
        resource_index
        for resource_index in range(mask.bit_length() // FIELD_WIDTH)
        if mask & get_guard_bit(resource_index)
    ]


def get_greater_mask(a: ResourceVector, b: ResourceVector) -> ResourceMask:
    """Return the mask of the resources in which `a` is greater than `b`."""
    guards = _guard_masks[a.bit_length()]
    return ~((b | guards) - a) & guards


def has_capacity(available: ResourceVector, required: ResourceVector) -> bool:
    """Return whether `available` is at least `required` in every resource."""
    guards = _guard_masks[required.bit_length()]
    return ((available | guards) - required) & guards == guards


def apply_mask(vector: ResourceVector, mask: ResourceMask) -> ResourceVector:
    """Return `vector` with every resource outside `mask` set to zero."""
    return vector & (mask - (mask >> _GUARD_OFFSET))


def subtract_saturating(a: ResourceVector, b: ResourceVector) -> ResourceVector:
    """Return max(0, a - b) for each resource."""
    guards = _guard_masks[(a | b).bit_length()]
    difference = (a | guards) - b
    nonnegative_mask = difference & guards
    return difference & (nonnegative_mask - (nonnegative_mask >> _GUARD_OFFSET))


def get_elementwise_max(a: ResourceVector, b: ResourceVector) -> ResourceVector:
    return b + subtract_saturating(a, b)


def get_elementwise_min(a: ResourceVector, b: ResourceVector) -> ResourceVector:
    return a - subtract_saturating(a, b)


def scale_vector(vector: ResourceVector, factor: float) -> ResourceVector:
    millionths = round(factor * 10**6)
    return pack_vector(
        (resource_index, value * millionths // 10**6)
        for resource_index, value in enumerate(unpack_vector(vector))
    )


def get_dominant_share(vector: ResourceVector, capacity: ResourceVector) -> float:
    """Return the largest ratio of `vector` to `capacity` over the resources in `capacity`."""
    share = 0.0
    while vector and capacity:
        if total := capacity & AMOUNT_MASK:
            fraction = (vector & AMOUNT_MASK) / total
            if fraction > share:
                share = fraction
        vector >>= FIELD_WIDTH
        capacity >>= FIELD_WIDTH
    return share


class ResourceRequirement:
    """The resources of one container, with constants that reduce a fit check to one addition."""

    __slots__ = ("bias", "gpu", "mask", "resources", "vector")

    def __init__(self, resources: Resources, vector: ResourceVector) -> None:
        self.resources = resources
        self.vector = vector
        self.mask: ResourceMask = get_greater_mask(vector, 0)
        # It fits if `(available + bias) & mask == mask`, even if `available` has negative amounts.
        self.bias = _guard_masks[vector.bit_length()] - vector
        self.gpu = get_amount(vector, GPU_INDEX)

    def fits_in(self, available: ResourceVector) -> bool:
        return (available + self.bias) & self.mask == self.mask

    def get_insufficient_mask(self, available: ResourceVector) -> ResourceMask:
        """Return the mask of the required resources of which `available` has too little."""
        return ~(available + self.bias) & self.mask

    def count_fitting(self, available: ResourceVector, mask: ResourceMask = -1) -> int:
        """Return how many such containers fit in `available`, by the resources in `mask`."""
        required, count = apply_mask(self.vector, self.mask & mask), AMOUNT_MASK
        while required:
            if value := required & AMOUNT_MASK:
                count = min(count, (available & AMOUNT_MASK) // value)
            required >>= FIELD_WIDTH
            available >>= FIELD_WIDTH
        return count


class ResourceRegistry:
    """Assigns each resource name its index in a vector, and converts between the two forms."""

    def __init__(self, names: Iterable[str] = ("cpu", "memory", "gpu")) -> None:
        self.names = list(names)
        self._indexes = {name: resource_index for resource_index, name in enumerate(self.names)}
        # The mask of all registered resources.
        self.full_mask: ResourceMask = sum(map(get_guard_bit, self._indexes.values()))
        self._requirements: dict[tuple[object, ...], ResourceRequirement] = {}

    def find_unknown_names(self, resources: Resources) -> list[str]:
        return [*filterfalse(self._indexes.__contains__, resources)]

    def register_resource(self, name: str) -> int:
        """Return the index of the resource `name`, and assign the next index if it is new."""
        if name not in self._indexes:
            self._indexes[name] = len(self.names)
            self.full_mask |= get_guard_bit(len(self.names))
            self.names.append(name)
        return self._indexes[name]

    def get_requirement(self, resources: Resources) -> ResourceRequirement:
        """Return the cached requirement for `resources`, and register any new resource names."""
        key = (*resources, *resources.values())
        requirement = self._requirements.get(key)
        if requirement is None:
            if len(self._requirements) >= _MAX_CACHED_REQUIREMENTS:
                self._requirements.clear()
            vector = 0
            for name, value in resources.items():
                vector += to_milli(value) << self.register_resource(name) * FIELD_WIDTH
            requirement = self._requirements[key] = ResourceRequirement(resources, vector)
        return requirement

    def get_mask(self, names: Iterable[str]) -> ResourceMask:
        """Return the mask of `names`, and register any that are new."""
        return sum(get_guard_bit(self.register_resource(name)) for name in set(names))

    def get_names(self, mask: ResourceMask) -> tuple[str, ...]:
        return tuple(
            sorted(self.names[resource_index] for resource_index in list_resource_indexes(mask))
        )

    def to_resources(self, vector: ResourceVector, zero_mask: ResourceMask = 0) -> Resources:
        """Return `vector` as amounts by name. Zeros are omitted, except those in `zero_mask`."""
        zero_amounts: Resources = dict.fromkeys(self.get_names(zero_mask), 0) if zero_mask else {}
        return zero_amounts | {
            name: from_milli(value)
            for name, value in zip(self.names, unpack_vector(vector), strict=False)
            if value
        }
