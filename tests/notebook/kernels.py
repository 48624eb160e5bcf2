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

    def click(self, model_id):
        content = {"comm_id": model_id, "data": {"method": "custom", "content": {"event": "click"}}}
        self._client.shell_channel.send(self._client.session.msg("comm_msg", content))

    def messages_until_end(self, request):
        """Yield each message of any cell, after that cell's request, until this cell ends."""
        while True:
            message = self._client.get_iopub_msg(timeout=120)
            cell = message["parent_header"].get("msg_id")
            if cell == request and message["content"].get("execution_state") == "idle":
                return
            yield cell, message

    def finish(self, request):
        """Wait for a cell's end, and return its outputs' contents."""
        kinds = ("stream", "display_data", "execute_result", "error")
        return [
            message["content"]
            for cell, message in self.messages_until_end(request)
            if cell == request and message["msg_type"] in kinds
        ]

    def answer(self, text):
        """Wait for a prompt, and type a line."""
        self._client.get_stdin_msg(timeout=120)
        self._client.input(text)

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
