from asyncdata.pipeline.chunks import StartPosition


def test_an_input_may_be_opened_while_another_thread_takes_a_state():
    start = StartPosition([3, [1], [2]])

    class First:
        def __call__(self):
            return None

        @property
        def position(self):
            start.inputs.append(StartPosition([2]))

    start.inputs.append(First())
    assert start() == [3, [1], [2]]
