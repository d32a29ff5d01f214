cmake_minimum_required(VERSION 3.18)
project(torchstow_kernels LANGUAGES CXX)
