// Prints the offsets that a version's headers give, as `Layout`'s `Debug` form would.

#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>

#define VERSION PY_MINOR_VERSION
#if VERSION >= 11
#include <internal/pycore_frame.h>
typedef _PyInterpreterFrame Frame;
_Static_assert(FRAME_OWNED_BY_GENERATOR == OWNED_BY_GENERATOR, "");
#else
typedef PyFrameObject Frame;
#endif
#if VERSION >= 14
_Static_assert(FRAME_OWNED_BY_INTERPRETER == OWNED_BY_INTERPRETER, "");
#elif VERSION >= 12
_Static_assert(FRAME_OWNED_BY_CSTACK == OWNED_BY_INTERPRETER, "");
#endif

_Static_assert(offsetof(PyASCIIObject, length) == OBJECT_LENGTH, "");
_Static_assert(offsetof(PyVarObject, ob_size) == OBJECT_LENGTH, "");
_Static_assert(offsetof(PyASCIIObject, state) == STRING_STATE, "");
_Static_assert(offsetof(PyBytesObject, ob_sval) == BYTES_DATA, "");
_Static_assert(offsetof(PyThreadState, prev) == THREAD_PREVIOUS, "");
_Static_assert(offsetof(PyThreadState, next) == THREAD_NEXT, "");
_Static_assert(offsetof(_PyRuntimeState, interpreters.main) ==
                   offsetof(_PyRuntimeState, interpreters.head) + 8, "");

#define VALUE(name, value) printf(#name ": %zu\n", (size_t)(value))
#define OFFSET(name, type, member) VALUE(name, offsetof(type, member))

int main(void) {
    VALUE(minor_version, VERSION);
    VALUE(ascii_data, sizeof(PyASCIIObject));
    VALUE(unicode_data, sizeof(PyCompactUnicodeObject));
    OFFSET(thread_id, PyThreadState, thread_id);
    OFFSET(code_first_line, PyCodeObject, co_firstlineno);
    OFFSET(code_file, PyCodeObject, co_filename);
    OFFSET(code_name, PyCodeObject, co_name);
#if VERSION == 9
    OFFSET(code_line_table, PyCodeObject, co_lnotab);
#else
    OFFSET(code_line_table, PyCodeObject, co_linetable);
#endif
#if VERSION <= 11
    OFFSET(code_serial, PyCodeObject, co_firstlineno);
#else
    OFFSET(code_serial, PyCodeObject, co_version);
#endif
#if VERSION <= 12
    OFFSET(runtime_main_interpreter, _PyRuntimeState, interpreters.main);
    OFFSET(frame_code, Frame, f_code);
#else
    OFFSET(thread_frame, PyThreadState, current_frame);
    OFFSET(frame_code, Frame, f_executable);
    OFFSET(frame_instruction, Frame, instr_ptr);
#endif
#if VERSION <= 10
    OFFSET(interpreter_threads, PyInterpreterState, tstate_head);
    OFFSET(thread_frame, PyThreadState, frame);
    OFFSET(frame_previous, Frame, f_back);
    OFFSET(frame_instruction, Frame, f_lasti);
    VALUE(frame_bytes, offsetof(Frame, f_lasti) + sizeof(int));
#else
    OFFSET(frame_previous, Frame, previous);
    OFFSET(frame_owner, Frame, owner);
    VALUE(frame_bytes, offsetof(Frame, owner) + 1);
    OFFSET(code_first_traceable, PyCodeObject, _co_firsttraceable);
    OFFSET(code_instructions, PyCodeObject, co_code_adaptive);
#endif
#if VERSION == 11 || VERSION == 12
    OFFSET(interpreter_threads, PyInterpreterState, threads.head);
    OFFSET(thread_frame, PyThreadState, cframe);
    VALUE(has_cframe, 1);
    OFFSET(cframe_frame, _PyCFrame, current_frame);
    OFFSET(frame_instruction, Frame, prev_instr);
#endif
}
