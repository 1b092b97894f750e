from engine_proc.engine import Engine
from engine_wire.launch import EngineLaunch
from engine_wire.processes import become_child

Engine(become_child("lockstep-engine", EngineLaunch)).run()
