from rvit_deploy.backends import Gpu


def gpu(major, minor, index=0):
    return Gpu(
        index=index,
        name="test",
        compute_capability=(major, minor),
        multiprocessors=58,
        memory_bytes=2**33,
        driver_version="13.0",
    )
