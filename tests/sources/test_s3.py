import gzip
import json
import math
import os
import sys

import pytest

from stagein.errors import SourceError, UsageError
from stagein.sources import read_object, source_errors, writable_filesystem
from stagein.sources.s3_listing import parse_page
from tests.sources.reading import CONTENT, NAME, fetch
from tests.support import faults


@pytest.fixture
def minio(s3):
    if not s3.is_minio:
        pytest.skip("only MinIO checks credentials")
    return s3


def forget_keys():
    return os.environ.pop("AWS_ACCESS_KEY_ID"), os.environ.pop("AWS_SECRET_ACCESS_KEY")


def public_bucket(s3, name, *actions):
    s3.client.create_bucket(Bucket=name)
    resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    allow = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    s3.client.put_bucket_policy(Bucket=name, Policy=policy)
    return f"s3://{name}"


def test_a_profile_gives_the_keys(s3, folder, tmp_path, opened):
    key, secret = forget_keys()
    (tmp_path / "config").write_text(
        f"[profile lab]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
    )
    os.environ.update(AWS_CONFIG_FILE=str(tmp_path / "config"), AWS_PROFILE="lab")
    assert fetch(opened(s3.upload(folder))) == CONTENT


def test_without_credentials_a_public_bucket_is_read_and_written(minio, folder, opened):
    url = minio.upload(folder, public_bucket(minio, "public", "s3:GetObject", "s3:PutObject"))
    forget_keys()
    source = opened(url)
    assert source.list() is None
    assert list(source.stat([NAME, *(f"absent-{number}" for number in range(20))])) == [NAME]
    assert fetch(source) == CONTENT
    filesystem, path = writable_filesystem(url)
    filesystem.pipe_file(f"{path}/new", b"new")
    assert minio.get(f"{url}/new") == b"new"
    with pytest.raises(SourceError, match="No AWS credentials were found"):
        opened(minio.upload(folder)).stat([NAME])


def test_a_wrong_secret_fails_and_is_not_shown(minio, folder, opened):
    url = minio.upload(folder)
    os.environ["AWS_SECRET_ACCESS_KEY"] = "a-wrong-secret"
    filesystem, path = writable_filesystem(url)

    def write():
        with source_errors(url):
            filesystem.pipe_file(f"{path}/new", b"new")

    for action in (opened(url).list, lambda: fetch(opened(url)), write):
        with pytest.raises(SourceError, match=r"(?i)signature") as caught:
            action()
        assert not caught.value.is_transient
        assert "a-wrong-secret" not in str(caught.value)


def test_a_wrong_bucket_is_named(s3, opened):
    source = opened("s3://no-such-bucket/d")
    for action in (source.list, lambda: source.stat([NAME])):
        with pytest.raises(SourceError, match="there is no bucket no-such-bucket at http"):
            action()


@pytest.mark.parametrize(
    ("url", "env"),
    [
        ("s3://", {}),
        ("s3://a bucket/d", {}),
        ("s3://bucket", {"AWS_PROFILE": "absent"}),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}),
        ("s3://bucket", {"AWS_ACCESS_KEY_ID": "without-its-secret"}),
        ("s3://bucket", {"AWS_ACCESS_KEY_ID": "two\nlines", "AWS_SECRET_ACCESS_KEY": "secret"}),
    ],
)
def test_bad_settings_are_usage_errors(opened, url, env):
    os.environ.update(env)
    with pytest.raises(UsageError):
        opened(url).stat([NAME])


def name_the_region_only_for_the_bucket(request, reply):
    reply.become(400, faults.s3_error("IllegalLocationConstraintException"))
    if request.method == "HEAD" and "/" not in request.name:
        reply.headers["x-amz-bucket-region"] = "eu-west-3"


@pytest.mark.parametrize(
    "redirect",
    [
        faults.status(301, x_amz_bucket_region="eu-west-3"),
        faults.status(307, x_amz_bucket_region="eu-west-3", location="http://127.0.0.1:1/"),
        faults.status(400, b"<Error><Region>eu-west-3</Region></Error>"),
        faults.Fault(name_the_region_only_for_the_bucket),
    ],
    ids=["301", "307", "400", "opt-in region"],
)
def test_a_bucket_in_another_region_is_followed(s3, proxy, folder, opened, redirect):
    def insist(request, reply):
        if "/eu-west-3/s3/" not in request.headers["authorization"]:
            redirect.after(request, reply)

    proxy.script.add(faults.Fault(insist, methods=faults.EVERY_METHOD, lasting=True))
    url = s3.upload(folder)
    assert fetch(opened(url)) == CONTENT
    assert len(opened(url).list()) == 1


def test_credentials_that_expire_are_found_again(s3, proxy, folder, tmp_path, opened):
    key, secret = forget_keys()
    keys = json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret})
    (tmp_path / "login.py").write_text(
        f"print({keys!r})\nwith open({str(tmp_path / 'logins')!r}, 'a') as log: log.write('x')"
    )
    (tmp_path / "config").write_text(
        f"[default]\ncredential_process={sys.executable} {tmp_path}/login.py"
    )
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    proxy.script.add(faults.expired(), nth=3)
    url = s3.upload(folder)
    assert fetch(opened(url)) == CONTENT
    assert (tmp_path / "logins").read_text() == "xx"
    proxy.script.add(faults.expired(), times=math.inf, methods=faults.EVERY_METHOD)
    with pytest.raises(SourceError, match="have expired") as caught:
        fetch(opened(url))
    assert not caught.value.is_transient


def test_an_object_stored_as_gzip_stays_so(s3, opened):
    url, stored = s3.new_url(), gzip.compress(CONTENT)
    s3.put(f"{url}/{NAME}", stored, ContentEncoding="gzip")
    assert fetch(opened(url)) == stored


def test_many_names_are_found_by_listing_only_where_they_are(
    s3, proxy, tmp_path, opened, monkeypatch
):
    monkeypatch.setattr("stagein.sources.s3.PAGE_KEYS", 50)
    names = [f"{group}/{number:04}" for group in "az" for number in range(20)]
    for name in names + [f"m/{number:04}" for number in range(100)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    source = opened(s3.upload(tmp_path))
    found = source.stat([*names, "a/absent", "zz"])
    assert [request.method for request in proxy.script.log] == ["LIST", "LIST"]
    assert sorted(found) == names
    assert read_object(source, found["z/0019"]) == b"z/0019"
    assert len(source.list(recursive=True)) == 140

    proxy.script.clear()
    sparse = [f"m/{number:04}" for number in range(0, 100, 5)] + names[-15:]
    assert sorted(source.stat(sparse)) == sparse
    assert len(proxy.script.requests(method="LIST")) == 1


def test_without_listing_a_denied_name_among_allowed_ones_is_missing(s3, proxy, folder, opened):
    proxy.script.add(faults.status(403), "absent", times=math.inf, methods=faults.EVERY_METHOD)
    url = s3.upload(folder)
    with pytest.raises(SourceError, match="absent: access is denied"):
        opened(url).stat([NAME, "absent"])
    proxy.script.add(faults.refuse_listing())
    assert list(opened(url).stat([NAME, "absent"])) == [NAME]


def test_a_listing_is_retried_and_leaves_out_folder_markers(s3, proxy, folder, opened, monkeypatch):
    monkeypatch.setattr("stagein.sources.retry.RETRY_SECONDS", 10)
    url = s3.upload(folder)
    s3.put(f"{url}/marker/", b"")
    for nth, fault in enumerate([faults.status(503), faults.short_body(), faults.empty_body()], 1):
        proxy.script.add(fault, nth=nth, methods=("LIST",))
    assert [stored.name for stored in opened(url).list(recursive=True)] == [NAME]
    assert len(proxy.script.log) == 4


def in_short_pages(s3, opened, monkeypatch, names):
    monkeypatch.setattr("stagein.sources.s3.PAGE_KEYS", 10)
    url = s3.new_url()
    for name in names:
        s3.put(f"{url}/{name}", b"x")
    s3.put(f"{url}2/beside", b"x")
    return opened(url)


def listed_names(s3, opened, monkeypatch, names):
    source = in_short_pages(s3, opened, monkeypatch, names)
    return [stored.name for stored in source.list(recursive=True)]


LARGE_FOLDERS = ("train/a b+c", "train/é%41", "train/z", "train-extra", "val")
IN_LARGE_FOLDERS = sorted(
    ["README", "train/index.json"] + [f"{to}/{n:02}" for to in LARGE_FOLDERS for n in range(12)]
)


def test_large_subfolders_are_each_listed_by_themselves(s3, proxy, opened, monkeypatch):
    assert listed_names(s3, opened, monkeypatch, IN_LARGE_FOLDERS) == IN_LARGE_FOLDERS
    # The top and train/ each cost a first page and a list of subfolders.
    assert len(proxy.script.requests(method="LIST")) == 2 * 2 + 2 * len(LARGE_FOLDERS)


@pytest.mark.parametrize(
    ("names", "requests"),
    [
        ([f"{n:02}/file" for n in range(25)], 3),
        ([f"00/{n:02}" for n in range(10)] + [f"{n:02}/file" for n in range(1, 16)], 4),
    ],
)
def test_small_subfolders_cost_no_request_each(s3, proxy, opened, monkeypatch, names, requests):
    assert listed_names(s3, opened, monkeypatch, names) == names
    assert len(proxy.script.requests(method="LIST")) == requests


def test_a_store_that_names_no_subfolders_is_listed_whole(s3, opened, monkeypatch):
    def without_folders(body, prefix):
        return parse_page(body, prefix)._replace(folders=[])

    monkeypatch.setattr("stagein.sources.s3.parse_page", without_folders)
    assert listed_names(s3, opened, monkeypatch, IN_LARGE_FOLDERS) == IN_LARGE_FOLDERS


def test_one_refused_subfolder_gives_no_listing_at_all(s3, proxy, opened, monkeypatch):
    source = in_short_pages(s3, opened, monkeypatch, IN_LARGE_FOLDERS)
    proxy.script.add(faults.status(403), nth=12, methods=("LIST",))
    assert source.list(recursive=True) is None
