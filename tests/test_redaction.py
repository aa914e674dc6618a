import pytest

from durax.redaction import without_passwords


@pytest.mark.parametrize(
    "password", ["hunter2", "a/b#c?d", "p@ss:w@rd", "12/34", "$ecret", "${A}b"]
)
@pytest.mark.parametrize(
    "text",
    [
        "postgresql+psycopg://me:{}@db:5432/mlflow",
        "redis://:{}@cache",
        "mssql://me@server:{}@db/x",
        "could not reach https://me:{0}@a/x, nor http://b:80;https://you:{0}@c (ask me@lab)",
        "postgresql://db/mlflow?user=me&password={}&sslmode=require",
        "https://host/file?access_token={} was refused",
        "mssql://db/x?driver=y;PWD={}",
    ],
)
def test_a_password_is_hidden_and_the_rest_stays(text, password):
    assert without_passwords(text.format(password)) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:${DB_PASSWORD}@db/mlflow?token=$TOKEN",
        "hf://datasets/org/name@main/train.parquet",
        "gs://bucket/12:30@night",
        "ssh://git@host:22/repository",
        "http://[::1]:8000/status is down; write to me@lab",
        "a prompt that says ?password=x",
    ],
)
def test_a_text_without_one_is_unchanged(text):
    assert without_passwords(text) == text
