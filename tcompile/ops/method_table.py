"""The operators that are Tensor's methods as they stand, and their in-place forms."""

from . import (
    creation,
    distributions,
    einsum,
    formats,
    indexing,
    inplace,
    legacy,
    linalg,
    maths,
    norms,
    order,
    pointwise,
    random,
    rearrange,
    reduction,
    scans,
    solvers,
    special,
    statistics,
)
from . import scatter as scatter_ops
from . import shape as shape_ops
from .inplace import in_place, scatter_in_place


class OperatorMethods:
    __slots__ = ()

    abs = pointwise.abs
    add = pointwise.add
    addcdiv = pointwise.addcdiv
    addcmul = pointwise.addcmul
    atan2 = pointwise.atan2
    bitwise_and = pointwise.bitwise_and
    bitwise_not = pointwise.bitwise_not
    bitwise_or = pointwise.bitwise_or
    bitwise_xor = pointwise.bitwise_xor
    ceil = pointwise.ceil
    clamp = pointwise.clamp
    clip = pointwise.clip
    cos = pointwise.cos
    div = pointwise.div
    eq = pointwise.eq
    erf = pointwise.erf
    exp = pointwise.exp
    expm1 = pointwise.expm1
    floor = pointwise.floor
    floor_divide = pointwise.floor_divide
    fmod = pointwise.fmod
    ge = pointwise.ge
    gt = pointwise.gt
    isfinite = pointwise.isfinite
    isinf = pointwise.isinf
    isnan = pointwise.isnan
    le = pointwise.le
    lerp = pointwise.lerp
    log = pointwise.log
    log1p = pointwise.log1p
    logical_and = pointwise.logical_and
    logical_not = pointwise.logical_not
    logical_or = pointwise.logical_or
    lt = pointwise.lt
    masked_fill = pointwise.masked_fill
    _masked = pointwise.masked
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul = pointwise.mul
    ne = pointwise.ne
    neg = pointwise.neg
    pow = pointwise.pow
    reciprocal = pointwise.reciprocal
    relu = pointwise.relu
    remainder = pointwise.remainder
    round = pointwise.round
    rsqrt = pointwise.rsqrt
    sigmoid = pointwise.sigmoid
    sign = pointwise.sign
    sin = pointwise.sin
    sqrt = pointwise.sqrt
    square = pointwise.square
    sub = pointwise.sub
    tanh = pointwise.tanh
    trunc = pointwise.trunc

    absolute = maths.absolute
    acos = maths.acos
    acosh = maths.acosh
    arccos = maths.arccos
    arccosh = maths.arccosh
    arcsin = maths.arcsin
    arcsinh = maths.arcsinh
    arctan = maths.arctan
    arctan2 = maths.arctan2
    arctanh = maths.arctanh
    asin = maths.asin
    asinh = maths.asinh
    atan = maths.atan
    atanh = maths.atanh
    bitwise_left_shift = maths.bitwise_left_shift
    bitwise_right_shift = maths.bitwise_right_shift
    clamp_max = maths.clamp_max
    clamp_min = maths.clamp_min
    conj = maths.conj
    resolve_conj = maths.resolve_conj
    copysign = maths.copysign
    cosh = maths.cosh
    deg2rad = maths.deg2rad
    divide = maths.divide
    exp2 = maths.exp2
    fix = maths.fix
    float_power = maths.float_power
    fmax = maths.fmax
    fmin = maths.fmin
    frac = maths.frac
    greater = maths.greater
    greater_equal = maths.greater_equal
    heaviside = maths.heaviside
    hypot = maths.hypot
    isneginf = maths.isneginf
    isposinf = maths.isposinf
    ldexp = maths.ldexp
    less = maths.less
    less_equal = maths.less_equal
    log10 = maths.log10
    log2 = maths.log2
    logaddexp = maths.logaddexp
    logaddexp2 = maths.logaddexp2
    logical_xor = maths.logical_xor
    logit = maths.logit
    multiply = maths.multiply
    nan_to_num = maths.nan_to_num
    negative = maths.negative
    not_equal = maths.not_equal
    positive = maths.positive
    rad2deg = maths.rad2deg
    real = property(maths.real)
    sgn = maths.sgn
    signbit = maths.signbit
    sinc = maths.sinc
    sinh = maths.sinh
    subtract = maths.subtract
    tan = maths.tan
    true_divide = maths.true_divide
    xlogy = maths.xlogy

    digamma = special.digamma
    erfc = special.erfc
    erfinv = special.erfinv
    lgamma = special.lgamma

    chunk = shape_ops.chunk
    expand = shape_ops.expand
    flatten = shape_ops.flatten
    flip = shape_ops.flip
    movedim = shape_ops.movedim
    narrow = shape_ops.narrow
    permute = shape_ops.permute
    repeat = shape_ops.repeat
    reshape = shape_ops.reshape
    select = shape_ops.select
    split = shape_ops.split_method
    squeeze = shape_ops.squeeze
    t = shape_ops.t
    transpose = shape_ops.transpose
    tril = shape_ops.tril
    triu = shape_ops.triu
    unbind = shape_ops.unbind
    unflatten = shape_ops.unflatten
    unfold = shape_ops.unfold
    unsqueeze = shape_ops.unsqueeze

    adjoint = rearrange.adjoint
    broadcast_to = rearrange.broadcast_to
    diag = rearrange.diag
    diag_embed = rearrange.diag_embed
    diagflat = rearrange.diagflat
    diagonal = rearrange.diagonal
    diff = rearrange.diff
    dsplit = rearrange.dsplit
    fliplr = rearrange.fliplr
    flipud = rearrange.flipud
    hsplit = rearrange.hsplit
    moveaxis = rearrange.moveaxis
    ravel = rearrange.ravel
    repeat_interleave = rearrange.repeat_interleave
    roll = rearrange.roll
    rot90 = rearrange.rot90
    split_with_sizes = rearrange.split_with_sizes
    swapaxes = rearrange.swapaxes
    swapdims = rearrange.swapdims
    tensor_split = rearrange.tensor_split
    tile = rearrange.tile
    vsplit = rearrange.vsplit

    as_strided = formats.as_strided
    contiguous = formats.contiguous
    resize_ = formats.resize_
    resize_as_ = formats.resize_as_
    view = formats.view

    all = reduction.all
    allclose = reduction.allclose
    amax = reduction.amax
    amin = reduction.amin
    any = reduction.any
    argmax = reduction.argmax
    argmin = reduction.argmin
    equal = reduction.equal
    isclose = reduction.isclose
    log_softmax = reduction.log_softmax
    logsumexp = reduction.logsumexp
    max = reduction.max
    mean = reduction.mean
    min = reduction.min
    prod = reduction.prod
    softmax = reduction.softmax
    sum = reduction.sum
    sum_to_size = reduction.sum_to_size

    argsort = order.argsort
    cummax = scans.cummax
    cummin = scans.cummin
    cumprod = scans.cumprod
    cumsum = scans.cumsum
    kthvalue = order.kthvalue
    logcumsumexp = scans.logcumsumexp
    msort = order.msort
    sort = order.sort
    topk = order.topk

    aminmax = statistics.aminmax
    bincount = statistics.bincount
    corrcoef = statistics.corrcoef
    count_nonzero = statistics.count_nonzero
    cov = statistics.cov
    histc = statistics.histc
    median = statistics.median
    mode = statistics.mode
    nanmean = statistics.nanmean
    nanmedian = statistics.nanmedian
    nanquantile = statistics.nanquantile
    nansum = statistics.nansum
    quantile = statistics.quantile
    std = statistics.std
    unique = statistics.unique
    unique_consecutive = statistics.unique_consecutive
    var = statistics.var

    dist = norms.dist
    norm = norms.norm
    renorm = norms.renorm

    gather = indexing.gather
    index_select = indexing.index_select
    nonzero = indexing.nonzero

    argwhere = scatter_ops.argwhere
    diagonal_scatter = scatter_ops.diagonal_scatter
    index_add = scatter_ops.index_add
    index_copy = scatter_ops.index_copy
    index_fill = scatter_ops.index_fill
    index_put = scatter_ops.index_put
    index_reduce = scatter_ops.index_reduce
    masked_scatter = scatter_ops.masked_scatter
    masked_select = scatter_ops.masked_select
    put = scatter_ops.put
    scatter = scatter_ops.scatter
    scatter_add = scatter_ops.scatter_add
    scatter_reduce = scatter_ops.scatter_reduce
    select_scatter = scatter_ops.select_scatter
    slice_scatter = scatter_ops.slice_scatter
    take = scatter_ops.take
    take_along_dim = scatter_ops.take_along_dim

    addbmm = linalg.addbmm
    addmm = linalg.addmm
    addmv = linalg.addmv
    addr = linalg.addr
    baddbmm = linalg.baddbmm
    bmm = linalg.bmm
    cross = linalg.cross
    dot = linalg.dot
    ger = linalg.ger
    kron = linalg.kron
    matmul = linalg.matmul
    matrix_power = linalg.matrix_power
    mm = linalg.mm
    mv = linalg.mv
    outer = linalg.outer
    trace = linalg.trace
    vdot = linalg.vdot

    inner = einsum.inner
    det = solvers.det
    inverse = solvers.inverse
    logdet = solvers.logdet
    slogdet = solvers.slogdet

    new_full = creation.new_full
    new_ones = creation.new_ones
    new_zeros = creation.new_zeros

    new = legacy.new
    new_tensor = legacy.new_tensor

    multinomial = random.multinomial

    bernoulli = distributions.bernoulli
    bernoulli_ = distributions.bernoulli_
    cauchy_ = distributions.cauchy_
    exponential_ = distributions.exponential_
    geometric_ = distributions.geometric_
    log_normal_ = distributions.log_normal_
    normal_ = distributions.normal_
    random_ = distributions.random_
    uniform_ = distributions.uniform_

    copy_ = inplace.copy_
    fill_ = inplace.fill_
    fill_diagonal_ = inplace.fill_diagonal_
    zero_ = inplace.zero_

    abs_ = in_place(abs)
    add_ = in_place(add)
    addcdiv_ = in_place(addcdiv)
    addcmul_ = in_place(addcmul)
    atan2_ = in_place(atan2)
    bitwise_and_ = in_place(bitwise_and)
    bitwise_not_ = in_place(bitwise_not)
    bitwise_or_ = in_place(bitwise_or)
    bitwise_xor_ = in_place(bitwise_xor)
    ceil_ = in_place(ceil)
    clamp_ = in_place(clamp)
    clip_ = in_place(clip)
    cos_ = in_place(cos)
    div_ = in_place(div)
    eq_ = in_place(eq)
    erf_ = in_place(erf)
    exp_ = in_place(exp)
    expm1_ = in_place(expm1)
    floor_ = in_place(floor)
    floor_divide_ = in_place(floor_divide)
    fmod_ = in_place(fmod)
    ge_ = in_place(ge)
    gt_ = in_place(gt)
    le_ = in_place(le)
    lerp_ = in_place(lerp)
    log_ = in_place(log)
    log1p_ = in_place(log1p)
    logical_and_ = in_place(logical_and)
    logical_not_ = in_place(logical_not)
    logical_or_ = in_place(logical_or)
    lt_ = in_place(lt)
    masked_fill_ = in_place(masked_fill)
    mul_ = in_place(mul)
    ne_ = in_place(ne)
    neg_ = in_place(neg)
    pow_ = in_place(pow)
    reciprocal_ = in_place(reciprocal)
    relu_ = in_place(relu)
    remainder_ = in_place(remainder)
    round_ = in_place(round)
    rsqrt_ = in_place(rsqrt)
    sigmoid_ = in_place(sigmoid)
    sign_ = in_place(sign)
    sin_ = in_place(sin)
    sqrt_ = in_place(sqrt)
    square_ = in_place(square)
    sub_ = in_place(sub)
    tanh_ = in_place(tanh)
    trunc_ = in_place(trunc)
    absolute_ = in_place(absolute)
    acos_ = in_place(acos)
    acosh_ = in_place(acosh)
    arccos_ = in_place(arccos)
    arccosh_ = in_place(arccosh)
    arcsin_ = in_place(arcsin)
    arcsinh_ = in_place(arcsinh)
    arctan_ = in_place(arctan)
    arctan2_ = in_place(arctan2)
    arctanh_ = in_place(arctanh)
    asin_ = in_place(asin)
    asinh_ = in_place(asinh)
    atan_ = in_place(atan)
    atanh_ = in_place(atanh)
    bitwise_left_shift_ = in_place(bitwise_left_shift)
    bitwise_right_shift_ = in_place(bitwise_right_shift)
    clamp_max_ = in_place(clamp_max)
    clamp_min_ = in_place(clamp_min)
    copysign_ = in_place(copysign)
    cosh_ = in_place(cosh)
    deg2rad_ = in_place(deg2rad)
    divide_ = in_place(divide)
    exp2_ = in_place(exp2)
    fix_ = in_place(fix)
    float_power_ = in_place(float_power)
    frac_ = in_place(frac)
    greater_ = in_place(greater)
    greater_equal_ = in_place(greater_equal)
    heaviside_ = in_place(heaviside)
    hypot_ = in_place(hypot)
    ldexp_ = in_place(ldexp)
    less_ = in_place(less)
    less_equal_ = in_place(less_equal)
    log10_ = in_place(log10)
    log2_ = in_place(log2)
    logical_xor_ = in_place(logical_xor)
    logit_ = in_place(logit)
    multiply_ = in_place(multiply)
    nan_to_num_ = in_place(nan_to_num)
    negative_ = in_place(negative)
    not_equal_ = in_place(not_equal)
    rad2deg_ = in_place(rad2deg)
    sgn_ = in_place(sgn)
    sinc_ = in_place(sinc)
    sinh_ = in_place(sinh)
    subtract_ = in_place(subtract)
    tan_ = in_place(tan)
    true_divide_ = in_place(true_divide)
    xlogy_ = in_place(xlogy)
    digamma_ = in_place(digamma)
    erfc_ = in_place(erfc)
    erfinv_ = in_place(erfinv)
    lgamma_ = in_place(lgamma)
    squeeze_ = formats.reshaping_in_place("squeeze")
    t_ = formats.reshaping_in_place("t")
    transpose_ = formats.reshaping_in_place("transpose")
    tril_ = in_place(tril)
    triu_ = in_place(triu)
    unsqueeze_ = formats.reshaping_in_place("unsqueeze")
    swapaxes_ = formats.reshaping_in_place("swapaxes")
    swapdims_ = formats.reshaping_in_place("swapdims")
    cumprod_ = in_place(cumprod)
    cumsum_ = in_place(cumsum)
    renorm_ = in_place(renorm)
    index_add_ = scatter_in_place(index_add)
    index_copy_ = scatter_in_place(index_copy)
    index_fill_ = scatter_in_place(index_fill)
    index_put_ = scatter_in_place(index_put)
    index_reduce_ = in_place(index_reduce)
    masked_scatter_ = in_place(masked_scatter)
    put_ = in_place(put)
    scatter_ = scatter_in_place(scatter)
    scatter_add_ = scatter_in_place(scatter_add)
    scatter_reduce_ = in_place(scatter_reduce)
    addbmm_ = in_place(addbmm)
    addmm_ = in_place(addmm)
    addmv_ = in_place(addmv)
    addr_ = in_place(addr)
    baddbmm_ = in_place(baddbmm)
