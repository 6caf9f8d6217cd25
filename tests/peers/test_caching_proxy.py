"""Two nodes ask a caching proxy for the same ranges of the same URLs, so the second only hits."""

import os

import pytest

from tests.peers.conftest import served, stage
from tests.support.command import require
from tests.support.faulty import S3Proxy
from tests.support.servers import free_port, running
from tests.support.trees import tree_of

pytestmark = pytest.mark.server


@pytest.fixture
def cache_for(tmp_path, stack):
    """Starts nginx as an HTTP proxy for one origin, with an entry for each URL and range."""

    def start(origin):
        folder, port = tmp_path / "nginx", free_port()
        folder.mkdir()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off;
            master_process off;
            pid "{folder}/nginx.pid";
            events {{}}
            http {{
                {" ".join(f'{kind}_temp_path "{folder}/temp";' for kind in kinds)}
                access_log off;
                proxy_cache_path "{folder}/cache" keys_zone=data:1m;
                server {{
                    listen 127.0.0.1:{port};
                    location = /health {{ return 200; }}
                    location / {{
                        proxy_pass {origin.url};
                        proxy_set_header Host $http_host;
                        proxy_set_header Range $http_range;
                        proxy_cache data;
                        proxy_cache_convert_head off;
                        proxy_cache_key $request_method$http_host$request_uri$http_range;
                        proxy_cache_valid 206 1h;
                    }}
                }}
            }}
        """)
        command = [require("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
        stack.enter_context(running(command, f"http://127.0.0.1:{port}/health", folder / "log"))
        os.environ.update(http_proxy=f"http://127.0.0.1:{port}", no_proxy="", NO_PROXY="")

    return start


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_the_second_node_takes_nothing_from_the_origin(
    kind, mixed, server, cache_for, stack, tmp_path, request
):
    origin, url = server, server.url
    if kind == "s3":
        s3 = request.getfixturevalue("s3")
        origin, url = stack.enter_context(S3Proxy(s3.endpoint)), s3.upload(mixed.folder)
        os.environ.update(origin.env)
    cache_for(origin)
    first = stage(url, tmp_path / "a", node="a")
    assert served(origin) >= first.bytes_fetched
    origin.script.log.clear()
    assert stage(url, tmp_path / "b", node="b").bytes_fetched == first.bytes_fetched
    assert [one.name for one in origin.script.log if one.method == "GET" and one.status < 300] == []
    assert tree_of(tmp_path / "b") == mixed.expected
