"""The documented rules of other object stores, as faults for an `S3Proxy` in front of MinIO."""

from collections import defaultdict
from urllib.parse import parse_qs

from tests.support.faults import EVERY_METHOD, Fault, s3_error


def _rule(refusal):
    """`refusal(request)` gives the status and code for a request that breaks the rule."""

    def judge(request, reply):
        if refused := refusal(request):
            reply.become(refused[0], s3_error(*refused[1:]))

    return Fault(judge, methods=EVERY_METHOD, lasting=True)


def parts_of_one_length():
    """Cloudflare R2: all parts but the last have one length, and the last is no longer."""
    uploads = defaultdict(dict)

    def refusal(request):
        query = {name: values[0] for name, values in parse_qs(request.query).items()}
        parts = uploads[query.get("uploadId")]
        if "partNumber" in query:
            parts[int(query["partNumber"])] = int(request.headers["content-length"])
        elif request.method == "POST" and parts:
            *lengths, last = (parts[number] for number in sorted(parts))
            if len(set(lengths)) > 1 or last > max(lengths, default=last):
                return 400, "InvalidPart", "All non-trailing parts must have the same length."
        return None

    return _rule(refusal)


def no_aws_checksums():
    """Google Cloud Storage: neither checksum trailers nor the headers that announce them."""
    marks = {"x-amz-trailer", "x-amz-sdk-checksum-algorithm", "x-amz-checksum-crc32"}
    return _rule(lambda request: marks & set(request.headers) and (403, "SignatureDoesNotMatch"))


def requester_pays():
    """AWS: each request says that it pays, in a header that it signs."""

    def refusal(request):
        pays = request.headers.get("x-amz-request-payer") == "requester"
        is_signed = "x-amz-request-payer" in request.headers.get("authorization", "")
        return None if pays and is_signed else (403, "AccessDenied")

    return _rule(refusal)
