# Compiles with Zig's clang. tools/zig.py sets the two variables of the environment.
set(ZIG_TARGET $ENV{HOTCOLD_ZIG_TARGET})
find_program(ZIG zig PATHS "$ENV{HOTCOLD_ZIG_FOLDER}" NO_DEFAULT_PATH REQUIRED)
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/zig_rules.cmake")

# Naming the system makes CMake take every build for a cross build, in which FindPython runs no
# interpreter. So it is named only if it is another.
string(REGEX MATCH "^[^-]+" processor ${ZIG_TARGET})
if(ZIG_TARGET MATCHES "-windows")
  set(system Windows)
elseif(ZIG_TARGET MATCHES "-macos")
  set(system Darwin)
else()
  set(system Linux)
endif()
if(DEFINED TARGET_PYTHON)
  set(CMAKE_SYSTEM_NAME ${system})
  set(CMAKE_SYSTEM_PROCESSOR ${processor})
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES TARGET_PYTHON)

# Before it first links, Zig compiles the C++ library, which takes a minute or two, and it does so
# again for other options. So none of CMake's trials links. zig_rules.cmake takes -c away once the
# compiler is identified.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_FLAGS_INIT -c)

# Zig's linker strips, and these programs are either missing or made for another system.
set(CMAKE_STRIP "" CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL unused CACHE FILEPATH "")
set(CMAKE_RC_COMPILER "${ZIG}")
