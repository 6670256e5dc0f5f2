def isNeutronTarget(name):
    return name == "imxrt700"
