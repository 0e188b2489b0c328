"""A database's copies, as its repository has them now."""

from maintd.control import Control
from maintd.repository.repository import Repository


def repository(target):
    return Repository(target, Control())


def folder(target):
    return repository(target).folder


def backups(target, kind="backup"):
    """Newest first."""
    return repository(target).local(kind)


def newest(target):
    return repository(target).newest_backup()


def point_log(target):
    return repository(target).points
