import http.server
import json
import threading

from tests.data_pipeline.loader.test_lanes import loaders


class PairsByQuery(http.server.BaseHTTPRequestHandler):
    """Serves a file whose text is the URL's query."""

    def do_GET(self):
        body = (json.dumps({"q": self.path.partition("?")[2], "a": "yes"}) + "\n").encode() * 3
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def test_a_query_tells_sets_apart_and_is_not_logged(corpus, caplog):
    caplog.set_level("INFO", "maskwork")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PairsByQuery) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/pairs.jsonl"
        sets = [{"path": f"{url}?key=hush{number}", "input": "q", "target": "a"} for number in range(2)]
        try:
            _, first, second = loaders("t5-tiny", f"data.train={json.dumps([str(corpus), *sets])}").train.sources
        finally:
            server.shutdown()
    assert first.fingerprint != second.fingerprint
    assert f"{url}: 3 examples" in caplog.text and "hush" not in caplog.text
