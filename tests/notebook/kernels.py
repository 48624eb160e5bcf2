"""A real IPython kernel, started and stopped as Jupyter does it."""

import ast
import contextlib
import textwrap


class Kernel:
    def __init__(self, manager, client):
        self.manager = manager
        self._client = client

    def start(self, code):
        """Send a cell, and return what `finish` takes."""
        return self._client.execute(textwrap.dedent(code), stop_on_error=False)

    def finish(self, request):
        """Wait for a cell's end, and return its outputs' contents."""
        outputs = []
        while True:
            message = self._client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                return outputs
            if message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                outputs.append(message["content"])

    def run(self, code):
        outputs = self.finish(self.start(code))
        errors = ["\n".join(output["traceback"]) for output in outputs if "ename" in output]
        assert not errors, errors[0]
        return outputs

    def value(self, expression):
        (result,) = (output for output in self.run(expression) if "execution_count" in output)
        return ast.literal_eval(result["data"]["text/plain"])


@contextlib.contextmanager
def kernel():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=120)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)
