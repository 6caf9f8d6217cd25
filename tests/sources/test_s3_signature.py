import os
from urllib.parse import urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from stagein.sources.s3_access import BucketAccess


@pytest.mark.parametrize("token", ["", "a/session+token="])
@pytest.mark.parametrize(
    "url",
    [
        "https://bucket.s3.example:443/a%20b/../%E6%9D%B1//x%2B",
        "http://127.0.0.1:9000/bucket/?prefix=a%2Fb&list-type=2&list=&max-keys=1000",
        "http://[::1]:8080/bucket/key",
        "https://Bucket.example/",
    ],
)
def test_a_signature_is_the_one_that_an_aws_request_gets(url, token):
    os.environ.update(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="se/cret")
    os.environ.update(AWS_SESSION_TOKEN=token, AWS_REGION="eu-west-3")
    ours = BucketAccess("bucket", "s3://bucket").sign("GET", urlsplit(url))

    signer = S3SigV4Auth(Credentials("KEY", "se/cret", token), "s3", "eu-west-3")
    request = AWSRequest("GET", url)
    request.context["timestamp"] = ours["X-Amz-Date"]
    signer._modify_request_before_signing(request)
    claim = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(claim, request))
    del ours["Host"]
    assert ours == dict(request.headers)
