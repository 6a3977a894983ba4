"""What is known of a kernel beyond its prototype. It is read from the vendor's wrappers."""

from typing import NamedTuple


class KernelTraits(NamedTuple):
    """For an A2 or A3.

    Attributes:
        works_in_place: Its output may be exactly one of its inputs. Either the vendor's Inplace
            form is the same device kernel, or torch_npu hands it whatever ``out`` the user gave.
        ai_cpu_dtypes: The dtypes of its first tensor for which it runs on the slow AI CPU, of those
            that the compiler sends.
        ai_core_from: The release of CANN from which the AI Core has those too, if there is one.
        indexed_like: If it touches only as much of its first tensor as an index names: the
            positions of the tensors whose sizes add up to that.
        takes_any_view: It reads and writes strided views as they lie. Other kernels copy them.
        is_matrix_product: It runs on the matrix unit, which reads a transposed view as it lies.
        is_heavy: It uses the matrix unit at all, so a transfer is worth running beside it.
        takes_images: It refuses the format ND, and gets NCL, NCHW or NCDHW by rank.
        synchronizes: It waits for the stream, which no graph can.
        is_reentrant: The threads of several devices may prepare it at the same time.
    """

    works_in_place: bool = False
    ai_cpu_dtypes: tuple[str, ...] = ()
    ai_core_from: tuple[int, int] | None = None
    indexed_like: tuple[int, ...] = ()
    takes_any_view: bool = False
    is_matrix_product: bool = False
    is_heavy: bool = False
    takes_images: bool = False
    synchronizes: bool = False
    is_reentrant: bool = False
