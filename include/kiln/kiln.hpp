// Everything that a program needs to build, compile and run a graph.
#pragma once

#include <kiln/backward.hpp>
#include <kiln/control.hpp>
#include <kiln/decoding.hpp>
#include <kiln/device.hpp>
#include <kiln/dims.hpp>
#include <kiln/dtype.hpp>
#include <kiln/error.hpp>
#include <kiln/graph.hpp>
#include <kiln/ops.hpp>
#include <kiln/program.hpp>
#include <kiln/quantization.hpp>
#include <kiln/recurrent.hpp>
#include <kiln/sampling.hpp>
#include <kiln/selection.hpp>
#include <kiln/tensor.hpp>
#include <kiln/training.hpp>
