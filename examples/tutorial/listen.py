"""Stands in for Slack: prints the text of each alert that is posted to it."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer


class Alerts(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print("ALERT:", alert["text"], flush=True)
        self.send_response_only(204)
        self.end_headers()


HTTPServer(("127.0.0.1", 19650), Alerts).serve_forever()
