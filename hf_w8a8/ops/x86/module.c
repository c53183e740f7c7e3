/* The CPU's kernels as a Python module. cpu.py passes the number of a set of instructions, and bare addresses. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "operands.h"

static const Kernels *const SETS[] = {&avx2, &avx_vnni, &avx512, &avx512_vnni, &amx};

/* Below so much `work`, waking the threads costs more than they save. */
#define RUN(kernel, operands, work, least_work)                                              \
    int had_memory = 1;                                                                      \
    const int team = (work) > (least_work) ? threads : 1;                                    \
    Py_BEGIN_ALLOW_THREADS                                                                   \
    _Pragma("omp parallel num_threads(team) reduction(& : had_memory)")                      \
    had_memory = SETS[set]->kernel(&operands);                                               \
    Py_END_ALLOW_THREADS                                                                     \
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();

static int to_address(PyObject *number, void *address) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(address, &value, sizeof value);
    return value || !PyErr_Occurred();
}
#define ADDRESS(field) to_address, &field

/* Whether the compiler knew the set, and the system allows it. Linux gives AMX's registers to a process that asks. */
static PyObject *enable(PyObject *self, PyObject *set) {
    const Kernels *kernels = SETS[PyLong_AsLong(set)];
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (kernels == &amx && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA))
        Py_RETURN_FALSE;
#endif
    return PyBool_FromLong(kernels->matmul != NULL);
}

static PyObject *quantize_rows(PyObject *self, PyObject *args) {
    Rounding r = {0};
    int set, threads;
    if (!PyArg_ParseTuple(args, "iiO&O&O&O&O&nnnp|iO&pO&O&f", &set, &threads, ADDRESS(r.x), ADDRESS(r.divisor),
                          ADDRESS(r.static_scale), ADDRESS(r.codes), ADDRESS(r.scales), &r.M, &r.K, &r.width, &r.rotate,
                          &r.step, ADDRESS(r.floats), &r.gated, ADDRESS(r.norm_weight), ADDRESS(r.norm_bias), &r.eps))
        return NULL;
    RUN(quantize_rows, r, r.M * r.K, 8192)
}

static PyObject *matmul(PyObject *self, PyObject *args) {
    Product p = {0};
    PyObject *parts[MAX_PARTS] = {NULL};
    int set, threads;
    if (!PyArg_ParseTuple(args, "iiO&O&O&O&nnO|OO", &set, &threads, ADDRESS(p.codes), ADDRESS(p.scales),
                          ADDRESS(p.addend), ADDRESS(p.out), &p.M, &p.K, parts, parts + 1, parts + 2))
        return NULL;
    for (Part *part = p.parts; p.count < MAX_PARTS && parts[p.count]; p.count++, p.N += part++->N) {
        if (!PyArg_ParseTuple(parts[p.count], "O&O&O&n", ADDRESS(part->weight), ADDRESS(part->weight_scale),
                              ADDRESS(part->bias), &part->N))
            return NULL;
        part->first_column = p.N;
    }
    RUN(matmul, p, p.M * p.N * p.K, 65536)
}

static int to_heads(PyObject *tuple, void *address) {
    Heads *heads = address;
    return PyArg_ParseTuple(tuple, "O&nnn", ADDRESS(heads->values), &heads->by_batch, &heads->by_head, &heads->by_token);
}

static PyObject *attend(PyObject *self, PyObject *args) {
    Attention a;
    int set, threads;
    if (!PyArg_ParseTuple(args, "iiO&O&O&O&O&O&fnnnnnnp", &set, &threads, to_heads, &a.queries, to_heads, &a.keys,
                          to_heads, &a.values, to_heads, &a.mask, to_heads, &a.bias, ADDRESS(a.out), &a.scaling,
                          &a.batch, &a.heads, &a.kv_heads, &a.tokens, &a.length, &a.size, &a.is_causal))
        return NULL;
    RUN(attend, a, a.batch * a.heads * a.tokens * a.length * a.size, 65536)
}

static PyMethodDef functions[] = {
    {"attend", attend, METH_VARARGS, NULL},
    {"enable", enable, METH_O, NULL},
    {"quantize_rows", quantize_rows, METH_VARARGS, NULL},
    {"matmul", matmul, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_x86", NULL, 0, functions};

PyMODINIT_FUNC PyInit__x86(void) { return PyModuleDef_Init(&module); }
