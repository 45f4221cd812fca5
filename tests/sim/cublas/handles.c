// Gives cuBLAS and cuBLASLt callers the handles and answers they check; nothing is multiplied.
#include <string.h>

#include "../common/export.h"

static int create(void **handle) {
    static char opaque[64];
    *handle = opaque;
    return 0;
}

PUBLIC int cublasCreate_v2(void **handle) { return create(handle); }
PUBLIC int cublasLtCreate(void **handle) { return create(handle); }
PUBLIC int cublasLtMatmulDescCreate(void **handle) { return create(handle); }
PUBLIC int cublasLtMatrixLayoutCreate(void **handle) { return create(handle); }
PUBLIC int cublasLtMatmulPreferenceCreate(void **handle) { return create(handle); }

PUBLIC int cublasGetMathMode(void *handle, int *mode) { return *mode = 0; }
PUBLIC int cublasGetPointerMode_v2(void *handle, int *mode) { return *mode = 0; }

PUBLIC int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                          void *d, void *preference, int wanted, void *results,
                                          int *found) {
    enum { RESULT_BYTES = 96 };
    memset(results, 0, RESULT_BYTES);
    *found = 1;
    return 0;
}
