"""Which part of a URL is its signature."""

import pytest

from stagein.sources.tags import unsigned

SIGNATURES = {
    "S3": "X-Amz-Algorithm=1&X-Amz-Credential=1&X-Amz-Date=1&X-Amz-Expires=1"
    "&X-Amz-SignedHeaders=1&X-Amz-Security-Token=1&X-Amz-Signature=1",
    "S3 v2": "AWSAccessKeyId=1&Expires=1&Signature=1&x-amz-security-token=1",
    "GCS": "X-Goog-Algorithm=1&X-Goog-Credential=1&X-Goog-Date=1&X-Goog-Signature=1",
    "GCS v2": "GoogleAccessId=1&Expires=1&Signature=1",
    "Azure": "sv=1&ss=1&srt=1&sr=1&sp=1&st=1&se=1&sip=1&spr=1&si=1&skoid=1&sktid=1&skt=1&ske=1"
    "&sks=1&skv=1&sig=1",
    "CloudFront": "Expires=1&Policy=1&Signature=1&Key-Pair-Id=1",
    "OSS": "OSSAccessKeyId=1&Expires=1&Signature=1&security-token=1",
    "COS": "q-sign-algorithm=1&q-ak=1&q-sign-time=1&q-key-time=1&q-header-list=1&q-signature=1",
    "Swift": "temp_url_sig=1&temp_url_expires=1",
    "Akamai": "__token__=1",
    "logins": "accessToken=1&api_key=1&password=1&auth=1&jwt=1",
}


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
def test_only_the_signature_goes(signature):
    assert unsigned(f"https://me:pw@h/a?{signature}") == "https://h/a"
    assert unsigned(f"https://h/a?id=7&{signature}&versionId=2") == "https://h/a?id=7&versionId=2"


@pytest.mark.parametrize("query", ["st=3&se=9", "policy=ppo", "signal=eeg;design=2", "key=a.bin"])
def test_a_query_without_a_signature_stays_whole(query):
    assert unsigned(f"https://h/a?{query}") == f"https://h/a?{query}"
