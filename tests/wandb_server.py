"""A mock W&B server for the real client, `wandb sync` and agents. It can also fail or stall.

Behaviour that the client's requests do not determine follows W&B's documentation.
"""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from helpers import serve_http

API_KEY = "5ec12e7" + "0" * 33
HISTORY_FILE = "wandb-history.jsonl"
SUMMARY_FILE = "wandb-summary.json"
EVENTS_FILE = "wandb-events.jsonl"


@dataclass
class Run:
    name: str
    fields: dict = field(default_factory=dict)  # Keyed by upsertBucket's variable names.
    streams: dict = field(default_factory=dict)  # For each file, its lines by their offset.
    exit_code: int | None = None
    is_preempting: bool = False

    def get_lines(self, file):
        return [line for _, line in sorted(self.streams.get(file, {}).items())]

    @property
    def history(self):
        return list(map(json.loads, self.get_lines(HISTORY_FILE)))

    @property
    def summary(self):
        return json.loads(["{}", *self.get_lines(SUMMARY_FILE)][-1])

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}

    @property
    def state(self):
        if self.exit_code is None:
            return "running"
        if self.exit_code == 0:
            return "finished"
        return "preempted" if self.is_preempting else "failed"

    @property
    def project(self):
        entity = {"id": "e", "name": self.fields.get("entity", "team")}
        return {"id": "p", "name": self.fields["project"], "entity": entity}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_PUT(self):
        self.do_POST()

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server.requests.append(f"{self.path}\n{self.headers}".encode() + body)
        if server.state == "stalled":
            server.closing.wait(120)
            return None
        if server.state == "failing":
            return self.send_json({}, 503)
        if self.command == "PUT":
            server.uploads[self.path.removeprefix("/uploads/")] = body
            return self.send_json({})
        request = json.loads(body or "{}")
        if self.path.endswith("file_stream"):
            if not (run := server.runs.get(self.path.split("/")[-2])):
                return self.send_json({}, 404)
            self.handle_file_stream(run, request)
            return self.send_json({"exitcode": None, "limits": {}})
        return self.send_json(
            {"data": self.handle_query(request["query"], request.get("variables") or {})}
        )

    def handle_file_stream(self, run, request):
        for file, chunk in request.get("files", {}).items():
            run.streams.setdefault(file, {}).update(enumerate(chunk["content"], chunk["offset"]))
        run.is_preempting |= request.get("preempting", False)
        if request.get("complete"):
            run.exit_code = request["exitcode"]
            if run.state == "preempted" and run.name in self.server.assigned_trials:
                self.server.trials.insert(0, self.server.assigned_trials.pop(run.name))

    def handle_query(self, query, variables):
        for marker, operation in {
            "upsertBucket": self.upsert_run,
            "RunResumeStatus": self.get_resume_status,
            "createRunFiles": self.create_run_files,
            "query ArtifactType": lambda _: {"project": {"artifact": None}},
            "createArtifact(": self.create_artifact,
            "createArtifactManifest(": self.create_manifest,
            "createArtifactFiles(": self.create_artifact_files,
            "commitArtifact(": self.commit_artifact,
            "createAgent": lambda _: {"createAgent": {"agent": {"id": "agent"}}},
            "agentHeartbeat": self.handle_heartbeat,
            "sweep(": self.get_sweep,
        }.items():
            if marker in query:
                return operation(variables)
        viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}"}
        return {
            "viewer": viewer | {"teams": {"edges": []}},
            "serverInfo": {"features": [], "cliVersionInfo": {"max_cli_version": "9.0.0"}},
        }

    def upsert_run(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.server.runs.get(name) or Run(name)
        run.fields |= {key: value for key, value in variables.items() if value}
        self.server.runs[name] = run
        bucket = {"id": name, "name": name, "displayName": name, "project": run.project}
        # The strict case: only a client that resumes receives the history length.
        bucket["historyLineCount"] = 0
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def get_resume_status(self, variables):
        run = self.server.runs.get(variables["name"])
        if not run or run.fields["project"] != variables["project"]:
            return {"model": None}
        run.exit_code, run.is_preempting = None, False
        bucket = {
            "id": run.name,
            "name": run.name,
            "config": run.fields["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "eventsLineCount": len(run.get_lines(EVENTS_FILE)),
            "logLineCount": 0,
            "historyTail": json.dumps(run.get_lines(HISTORY_FILE)[-1:]),
            "eventsTail": json.dumps(run.get_lines(EVENTS_FILE)[-1:]),
            "wandbConfig": '{"t": 1}',
            "tags": run.fields.get("tags", []),
        }
        return {"model": run.project | {"bucket": bucket}}

    def create_upload_target(self, name):
        return {"name": name, "uploadUrl": f"{self.server.url}/uploads/{name}", "uploadHeaders": []}

    def create_run_files(self, variables):
        files = list(map(self.create_upload_target, variables["files"]))
        return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}

    def create_artifact(self, variables):
        name = variables["input"]["artifactCollectionName"]
        artifact = {"id": name, "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def create_manifest(self, variables):
        file = {"id": "f"} | self.create_upload_target(f"{variables['artifactID']}/manifest")
        return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}

    def create_artifact_files(self, variables):
        edges = [
            {
                "node": self.create_upload_target(f"{file['artifactID']}/{file['name']}")
                | {"artifact": {"id": file["artifactID"]}}
            }
            for file in variables["input"]["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def commit_artifact(self, variables):
        self.server.artifacts.add(variables["artifactID"])
        return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": "d"}}}

    def handle_heartbeat(self, variables):
        server, commands = self.server, []
        if running := json.loads(variables["runState"]):
            commands = [
                {"type": "stop", "run_id": name} for name in server.runs_to_stop & set(running)
            ]
        elif server.trials:
            commands = [server.trials.pop(0)]
            server.assigned_trials[commands[0]["run_id"]] = commands[0]
        else:
            commands = [{"type": "exit"}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def get_sweep(self, _):
        sweep = {"id": "s", "name": "s", "state": "RUNNING", "config": self.server.sweep}
        return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}

    def send_json(self, content, status=200):
        body = json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def run_wandb_server():
    with serve_http(Handler) as server:
        server.state, server.closing = "up", threading.Event()
        server.requests, server.runs, server.uploads, server.artifacts = [], {}, {}, set()
        server.trials, server.assigned_trials, server.runs_to_stop = [], {}, set()
        try:
            yield server
        finally:
            server.closing.set()
