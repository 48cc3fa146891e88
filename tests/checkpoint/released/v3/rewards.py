def length(response):
    return float(len(response))
