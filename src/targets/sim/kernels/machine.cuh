// What a simulated kernel sees of the simulator. Both sides include this.
#pragma once

struct SimulatedMachine {
  /// Of the thread that is running.
  int thread;
  int block[3];
  int grid[3];
  char* shared;

  /// `line` tells one barrier from another.
  void (*sync_block)(int line);
  void (*sync_wave)();
  const char* (*exchange)(const void* mine, int bytes);
  unsigned (*shuffle)(unsigned word, int lane);
  void (*copy_async)(void* to, const void* from, int bytes, bool valid);
  void (*commit_copies)();
  void (*wait_for_copies)(int pending);
  void (*pdl_wait)();
};

/// What the simulator checks a launch against.
struct SimulatedKernelLimits {
  int threads;
  int argument_bytes;
};
