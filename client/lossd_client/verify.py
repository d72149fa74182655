class VerifyMethods:
    pass


class AsyncVerifyMethods:
    pass
