"""The rules of AWS, R2 and GCS, and one way to reach them for reading and for writing."""

import math
import os
import shutil
import subprocess

import pytest

from stagein.errors import SourceError, SourceUnavailable
from stagein.sources import ReadPolicy, writable_filesystem
from stagein.sources.filesystem import FilesystemSource
from stagein.sources.meter import Meter
from tests.sources.reading import CONTENT, NAME, fetch
from tests.support import faults, s3_rules
from tests.support.faulty import S3Proxy
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import tree_of


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (403, "RequestTimeTooSkewed"),
        (400, "RequestTimeout"),
        (409, "PriorRequestNotComplete"),
        (400, "Throttling"),
        (403, "SlowDown"),
    ],
)
def test_a_code_that_may_clear_is_retried(s3, proxy, folder, opened, status, code):
    url, fault = s3.upload(folder), faults.status(status, faults.s3_error(code))
    rules = [proxy.script.add(fault, methods=(method,)) for method in ("GET", "LIST")]
    source = opened(url)
    assert fetch(source, source.list()[0]) == CONTENT
    assert [rule.hits for rule in rules] == [1, 1]


def test_a_write_that_sat_in_a_queue_is_signed_again(s3, proxy):
    skewed = faults.status(403, faults.s3_error("RequestTimeTooSkewed"))
    rule = proxy.script.add(skewed, methods=("PUT",))
    filesystem, path = writable_filesystem(s3.new_url())
    filesystem.pipe_file(f"{path}/new", b"new")
    assert (rule.hits, len(proxy.script.requests("new", "PUT"))) == (1, 2)


def test_a_wrong_clock_is_named_and_not_waited_for(s3, proxy, folder, opened):
    proxy.script.add(faults.status(403, faults.s3_error("RequestTimeTooSkewed")), times=math.inf)
    with pytest.raises(SourceUnavailable, match="clock is too far off") as caught:
        fetch(opened(s3.upload(folder)))
    assert caught.value.max_wait == 0


def test_a_requester_pays_bucket(s3, proxy, folder, opened):
    url = s3.upload(folder)
    proxy.script.add(s3_rules.requester_pays())
    with pytest.raises(SourceError, match="--requester-pays"):
        fetch(opened(url))
    through_s3fs = FilesystemSource(url, Meter(ReadPolicy(requester_pays=True)))
    for source in (opened(url, requester_pays=True), through_s3fs):
        proxy.script.log.clear()
        assert [stored.name for stored in source.list()] == [NAME]
        assert fetch(source) == CONTENT
        assert {request.method for request in proxy.script.log} == {"LIST", "HEAD", "GET"}
        assert {request.status for request in proxy.script.log} == {200, 206}


def test_pack_sends_parts_of_one_length(stagein, s3, proxy, folder, tmp_path):
    (folder / "tree").mkdir()
    (folder / "tree/member").write_bytes(noise(37 * MIB))  # its header puts the chunks out of step
    proxy.script.add(s3_rules.parts_of_one_length())
    url = s3.new_url()
    stagein("pack", folder, url, "--tar", "tree")
    assert sum("partNumber" in request.query for request in proxy.script.log) == 3
    stagein("sync", url, tmp_path / "dest", "--no-prefect", env=s3.env)
    assert tree_of(tmp_path / "dest") == tree_of(folder)


@pytest.fixture
def tls_proxy(s3, tls):
    with S3Proxy(s3.endpoint, tls.context) as running:
        os.environ.update(running.env)
        yield running


def test_pack_over_https_sends_a_signed_hash_and_no_trailer(stagein, s3, tls_proxy, tls, folder):
    tls_proxy.script.add(s3_rules.no_aws_checksums())
    url = s3.new_url()
    stagein("pack", folder, url, env={"AWS_CA_BUNDLE": tls.certificate})
    assert s3.get(f"{url}/{NAME}") == CONTENT
    [upload] = tls_proxy.script.requests(NAME, "PUT")
    assert upload.headers["x-amz-content-sha256"] == sha256(CONTENT)


@pytest.mark.parametrize("is_aws", [True, False], ids=["AWS", "asked for"])
def test_aws_still_gets_its_checksum(s3, proxy, monkeypatch, is_aws):
    if is_aws:
        monkeypatch.setattr("stagein.sources.s3fs_options._AWS_DOMAINS", ("127.0.0.1",))
    else:
        os.environ["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_supported"
    filesystem, path = writable_filesystem(s3.new_url())
    filesystem.pipe_file(f"{path}/new", b"new")
    assert "x-amz-checksum-crc32" in proxy.script.requests("new", "PUT")[0].headers


def write_and_read(url, opened):
    filesystem, path = writable_filesystem(url)
    filesystem.pipe_file(f"{path}/{NAME}", CONTENT)
    assert fetch(opened(url)) == CONTENT


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"])
def test_writing_trusts_what_reading_does(s3, tls_proxy, tls, tmp_path, opened, variable):
    (authorities := tmp_path / "authorities").mkdir()
    shutil.copy(tls.certificate, authorities)
    subprocess.run(["openssl", "rehash", authorities], check=True)
    os.environ[variable] = str(authorities) if variable.endswith("DIR") else tls.certificate
    write_and_read(s3.new_url(), opened)


def test_pack_names_a_certificate_that_is_not_trusted(stagein, s3, tls_proxy, folder):
    result = stagein("pack", folder, s3.new_url(), expect=3, env={"AWS_MAX_ATTEMPTS": 1})
    assert "certificate verify failed" in result.stderr
    assert not tls_proxy.script.log


@pytest.mark.parametrize(
    ("settings", "is_used"),
    [({"all_proxy": "{}"}, True), ({"http_proxy": "{}", "no_proxy": "127.0.0.0/8"}, False)],
    ids=["all_proxy", "a network in no_proxy"],
)
def test_writing_takes_the_proxy_that_reading_does(s3, opened, settings, is_used):
    with S3Proxy(s3.endpoint) as proxy:
        os.environ["no_proxy"] = ""
        os.environ.update({name: value.format(proxy.url) for name, value in settings.items()})
        write_and_read(s3.new_url(), opened)
    methods = {request.method for request in proxy.script.log}
    assert methods == ({"PUT", "HEAD", "GET"} if is_used else set())
