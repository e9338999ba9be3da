// Compiles the Python in the current folder, so that no reader's browser has to.
// Bytecode belongs to one version of Python, so it is Pyodide that makes it.

import { loadPyodide } from "pyodide";

const pyodide = await loadPyodide();
pyodide.mountNodeFS("/package", ".");
pyodide.runPython(`
from compileall import compile_dir
from py_compile import PycInvalidationMode

assert compile_dir("/package", quiet=1, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
`);
