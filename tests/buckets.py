"""Fixtures that run a test once in each kind of bucket. They give an empty bucket's address."""

import pytest

from tests import gcs, s3

S3_SERVERS = ["moto", pytest.param("minio", marks=pytest.mark.long)]
KINDS = ["gcs", *S3_SERVERS]


@pytest.fixture(params=KINDS)
def bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture(params=S3_SERVERS)
def s3_bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture(params=["disk", *KINDS])
def disk_or_bucket(request, tmp_path):
    is_disk = request.param == "disk"
    return str(tmp_path) if is_disk else request.getfixturevalue(f"{request.param}_bucket")


def server_of(bucket):
    """It has the `requests` so far, and does with each what its `fault(request)` says."""
    return gcs.emulator() if bucket.startswith("gs://") else s3.proxy()


def objects_in(bucket):
    """The names that a client other than Durax's sees."""
    if bucket.startswith("gs://"):
        return [blob.name for blob in gcs.client_bucket(bucket).list_blobs()]
    listing = s3.client().list_objects_v2(Bucket=bucket.removeprefix("s3://"))
    return [found["Key"] for found in listing.get("Contents", ())]


def upload(location, content):
    """With a client other than Durax's."""
    scheme, _, bucket, name = location.split("/", 3)
    if scheme == "gs:":
        gcs.client_bucket(bucket).blob(name).upload_from_string(content)
    else:
        s3.client().put_object(Bucket=bucket, Key=name, Body=content)
