"""Real servers on a free port of 127.0.0.1: in threads of this process, or as the command in a process of its own."""

import re
import threading
import time
from contextlib import contextmanager

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from longctx.serving.server import ServerConfig, http_server, listen
from longctx.serving.service import ServiceConfig, open_service
from tests.processes import Forked, run_command


class Server:
    def __init__(self, url, api_key="none", service=None):
        self.url, self.root, self.service = url, url.removesuffix("/v1"), service
        self.client = openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=300)

    def complete(self, prompt, **options):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0} | options)

    def chat(self, messages, **options):
        defaults = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 12}
        return self.client.chat.completions.create(**defaults | options)

    def post(self, route, **arguments):
        return requests.post(f"{self.url}/{route}", timeout=300, **arguments)

    def metric(self, name):
        families = text_string_to_metric_families(requests.get(f"{self.root}/metrics", timeout=300).text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_until_idle(self):
        wait_for(lambda: not self.metric("longctx_jobs_running") + self.metric("longctx_jobs_waiting"))


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def running(checkpoint, overrides=(), *, http=None, **settings):
    config = ServerConfig(port=0, served_name="tiny", **http or {})
    with (
        listen(config) as listener,
        open_service(str(checkpoint), overrides, ServiceConfig(**settings)) as service,
        http_server(service, listener, config) as url,
    ):
        (worker := threading.Thread(target=service.scheduler.run)).start()
        try:
            yield Server(url, (*config.access.api_keys, "none")[0], service)
        finally:
            service.scheduler.stop()
            worker.join()


@contextmanager
def command(*arguments, function=run_command, environment=None):
    """Yield the server and its process."""
    serve = ["serve", "--port", 0, "--served-name", "tiny", *arguments]
    with Forked(function, *serve, environment=environment) as process:

        def address():
            assert process.poll() is None, process.communicate()[1]
            return re.search(r"http://\S+/v1", process.stderr)

        yield Server(wait_for(address)[0]), process
