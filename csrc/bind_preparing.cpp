#include "bind_preparing.h"

#include "source_matrix.h"

using namespace nb::literals;

namespace hotcold {
namespace {

void multiply_source(Cpu& cpu, Input matrix, std::optional<Vector> bias, Input x, Output out) {
    const int outputs = size_of(matrix.shape(0)), inputs = size_of(matrix.shape(1));
    const int tokens = tokens_of(x, inputs, out, outputs);
    require(cpu.kernels.source.multiply, "these kernels leave a source's products to BLAS");
    require(!bias || bias->size() == size_t(outputs), "the bias must have the output's size");
    if (!tokens) return;
    Running running(cpu);
    source_product(cpu, matrix.data(), outputs, inputs, bias ? bias->data() : nullptr, x.data(),
                   tokens, out.data());
}

void rotate(Cpu& cpu, Strided matrix, Array<const int32_t, 1> which, Vector factors, Output out) {
    const int length = size_of(matrix.shape(1)), count = size_of(which.size());
    const size_t padded = round_up(length, 64);
    require(factors.size() == padded, "each padded column needs a factor");
    require(out.shape(0) == which.size() && out.shape(1) == padded,
            "the output has the wrong shape");
    for (int i = 0; i < count; ++i)
        require(which(i) >= 0 && size_t(which(i)) < matrix.shape(0), "there is no such row");
    Running running(cpu);
    rotate_rows(cpu, {matrix.data(), length, matrix.stride(0), matrix.stride(1)}, which.data(),
                count, factors.data(), out.data());
}

void encode(Cpu& cpu, int bits, Input values, Array<uint8_t, 2> rows, Array<float, 1> scales) {
    const int count = size_of(values.shape(0)), columns = size_of(values.shape(1));
    require(bits >= 2 && bits <= 5, "trellis rows have from 2 to 5 bits");
    require(columns % 64 == 0, "the values must be padded to a multiple of 64");
    require(rows.shape(0) == values.shape(0) && scales.size() == values.shape(0) &&
                rows.shape(1) == plane_bytes(columns, bits),
            "the rows or their scales have the wrong shape");
    Running running(cpu);
    encode_trellis(cpu, bits, values.data(), count, columns, rows.data(), scales.data());
}

void codes_of(Cpu& cpu, int bits, Bytes rows, size_t length, Array<uint8_t, 2> out) {
    const int count = size_of(rows.shape(0)), columns = size_of(length);
    require(bits >= 2 && bits <= 5, "trellis rows have from 2 to 5 bits");
    require(columns % 64 == 0 && rows.shape(1) == plane_bytes(columns, bits),
            "the rows do not have the bytes that their length needs");
    require(out.shape(0) == rows.shape(0) && out.shape(1) == size_t(round_up(columns, kBlock)),
            "the codes need room for whole blocks");
    Running running(cpu);
    for (int r = 0; r < count; ++r)
        cpu.kernels.trellis.decode(bits, rows.data() + r * rows.shape(1), rows.shape(1), 0, columns,
                                   out.data() + r * out.shape(1));
}

}  // namespace

void bind_preparing(nb::class_<Cpu>& cpu) {
    const auto out = "out"_a.noconvert();
    cpu.def_prop_ro("multiplies_sources",
                    [](const Cpu& self) { return self.kernels.source.multiply != nullptr; })
        .def("multiply_source", multiply_source, "matrix"_a, "bias"_a.none(), "x"_a, out)
        .def("rotate", rotate, "matrix"_a, "which"_a, "factors"_a, out)
        .def("encode", encode, "bits"_a, "values"_a, "rows"_a.noconvert(), "scales"_a.noconvert())
        .def("codes", codes_of, "bits"_a, "rows"_a, "columns"_a, out);
}

}  // namespace hotcold
