class NetworkMethods:
    pass


class AsyncNetworkMethods:
    pass
