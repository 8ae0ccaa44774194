"""C stubs that just succeed, for every function of CUDA's headers that `cuda/` does not define."""

import re

HEADERS = (
    *("cuda.h", "cuda_runtime_api.h", "cuda_profiler_api.h", "nccl.h"),
    *("cublas_v2.h", "cublasLt.h", "cusolverDn.h", "cusparse.h", "cufftXt.h"),
)

_PROTOTYPE = re.compile(
    r"\b(?:cudaError_t|CUresult|ncclResult_t|cufftResult|cu[a-z]+Status_t)\s+"
    r"(?:__attribute__\s*\(\(.*?\)\)\s*)?((?:cu|nccl)\w+)\s*\(([^()]*)\)\s*;"
)
# The real libraries answer these without a card.
_LEFT_ALONE = re.compile(r"(GetVersion|GetProperty)(_v2)?$")
# A caller allocates as much as it reads from a workspace-size argument, so a stub must set it.
_WORKSPACE = re.compile(r"(int|size_t)\s*\*\s*(?i:lwork|work\w*(size|bytes)\w*|p?buffersize\w*)$")


def stubs_source(preprocessed_headers: str) -> str:
    """The stubs' C source. They are weak symbols, so a definition in `cuda/` takes their place."""
    prototypes = dict(_PROTOTYPE.findall(preprocessed_headers))
    stubs = (_stub(name, text) for name, text in prototypes.items() if not _LEFT_ALONE.search(name))
    return "\n".join(["#include <stddef.h>", *stubs, ""])


def _stub(name: str, parameters: str) -> str:
    declared, body = [], ""
    if "bufferSize" in name or name.startswith("cufft"):
        for position, parameter in enumerate(text.strip() for text in parameters.split(",")):
            if workspace := _WORKSPACE.match(parameter):
                declared.append(f"{workspace[1]} *p{position}")
                body += f"if (p{position}) *p{position} = 0; "
            else:  # floating-point arguments travel in other registers
                real = re.match(r"(const )?(float|double) \w+$", parameter)
                declared.append(f"{real[2] if real else 'size_t'} p{position}")
    return (
        f"__attribute__((weak)) int {name}({', '.join(declared) or 'void'}) {{ {body}return 0; }}"
    )
